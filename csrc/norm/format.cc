// The part of a request that names a quantised format: its checks, and its fields in a job.
// python/normfuse/runtime/formats.py is its twin, and raises the same errors.
#include "norm/request.h"

namespace normfuse {
namespace {

// Bounds that keep a scale and its reciprocal normal in fp32.
constexpr double kLeastScale = 0x1p-126, kGreatestScale = 0x1p126;

int64_t round_up(int64_t count, int step) { return (count + step - 1) / step * step; }

bool is_nvfp4(Flags flags) { return (flags & (kFp4 | kMxScales)) == kFp4; }

void check_number(Name name, double scale) {
  if (!(scale >= kLeastScale && scale <= kGreatestScale))
    raise(kValueError, name, " is ", shown(scale), ", but must be from 2^-126 to 2^126");
}

}  // namespace

const Format& Request::format() const {
  for (const Format& format : kFormats) {
    if (format.flag == (flags & kFormatFlags)) return format;
  }
  if ((flags & kComputedScaleFlags) == kComputedScaleFlags)
    raise(kValueError, "scales can be per row or per block, but not both");
  raise(kValueError, "flags has bits ", flags & kFormatFlags, " that name no quantised format");
}

int Request::scale_columns() const {
  return scale_group ? static_cast<int>(scale_group) : format().groups[0];
}

bool Request::scale_spans_groups(int64_t width) const {
  if (!(flags & kComputedScaleFlags) || norm_width(width) >= width) return false;
  return !scale_columns() || norm_width(width) % scale_columns();
}

Request Request::without_quantizer() const {
  Request rest = *this;
  rest.take_format_of({});
  rest.flags &= ~kEveryRankFlags;
  return rest;
}

Request Request::quantizer_alone() const {
  Request quantizer;
  quantizer.take_format_of(*this);
  quantizer.flags = (flags & (kEveryRankFlags | kPdl)) | kPassThrough;
  return quantizer;
}

void Request::check_format_options() const {
  const Format& format = this->format();
  const bool computes_scales = flags & kComputedScaleFlags;
  if ((flags & kPowerOfTwo) && !computes_scales)
    raise(kValueError, "a static scale cannot be rounded to a power of two");
  if (least_scale != 0 && !computes_scales)
    raise(kValueError, "a static scale cannot have a least_scale");
  if ((flags & kPowerOfTwo) && (flags & (kMxScales | kFp4 | kInt8)))
    raise(kValueError, format.name, " scales take no power_of_two");
  uint32_t member = 1;
  for (const FormatOperand& operand : kFormatOperands) {
    if (operand.is_given(*this) && !(format.takes & member))
      raise(kValueError, format.name, " scales take no ", operand.name);
    member *= 2;
  }
  if (scale_group && !std::count(format.groups, std::end(format.groups), scale_group)) {
    raise(kValueError, Name{"scale_group", suffix}, " is ", int(scale_group),
          ", but must be one of ", format.groups[0], ", ", format.groups[1], ", ",
          format.groups[2]);
  }
}

void Request::check_format(const Tensor& x, Sizes shape) const {
  check_format_options();
  values.expect_given();
  const Format& format = this->format();
  const DLDevice device = x.raw->device;
  const int64_t width = shape.width(), group = scale_columns();
  if (group && width % group) {
    raise(kValueError, format.name, " scales need a width that is a multiple of ", group,
          ", but the width is ", width);
  }
  values.expect_device(device);
  values.expect_dtype(
      {Gpu::of(device, x.name).target.fnuz ? format.fnuz_elements : format.elements});
  int64_t sizes[kMaxDims] = {round_up(shape.rows(), kPaddedRows)};
  const int dims = pad_values ? 2 : shape.count;
  if (!pad_values) std::copy_n(shape.at, dims, sizes);
  sizes[dims - 1] = width / row_of(values.dtype).lanes;
  values.expect_shape({sizes, dims});

  if (flags & kComputedScaleFlags) {
    check_scales(device, shape);
    if (is_nvfp4(flags) && !global_scale) check_number({"global_scale", suffix}, static_scale);
  } else if (scales) {
    const Tensor scale = scales.renamed({"scale", suffix});
    scale.expect_device(device);
    scale.expect_dtype({format.scale_dtypes});
    scale.expect_one_element();
  } else {
    check_number({"scale", suffix}, static_scale);
  }
}

void Request::check_scales(DLDevice device, Sizes shape) const {
  const int64_t width = shape.width(), rows = shape.rows(), group = scale_columns();
  if (!group && width == 0)
    raise(kValueError, format().name, " scales need at least one column, but the width is 0");
  const int64_t count = group ? width / group : 1;
  int64_t wanted[2] = {pad_scales ? round_up(rows, kPaddedRows) : rows,
                       flags & kPackedScales ? (count + 3) / 4 : count};
  if (swizzled) wanted[0] = round_up(rows, kSwizzleRows) * round_up(count, 4);
  scales.expect_given();
  scales.expect(device, {format().scale_dtypes}, {wanted, swizzled ? 1 : 2});
  if (swizzled && scales.elements &&
      (scales.stride(0) != 1 || reinterpret_cast<uint64_t>(scales.data) % 4)) {
    raise(kValueError, scales.name, " is swizzled, so it must be contiguous and 4-byte aligned");
  }
}

void Request::describe_format(Job& job, int64_t rows, int64_t width) const {
  if (is_nvfp4(flags) ? !global_scale : !scales)
    job.static_scale = static_cast<float>(static_scale);
  if (format().least_scale) job.least_scale = static_cast<float>(format().least_scale);
  const int group = scale_columns();
  job.row_scales = static_cast<int32_t>(group ? width / group : 1);
  job.scale_shift = group ? __builtin_ctz(group) : 0;
  job.all_rows = rows;
  job.values_stride = pad_values ? values.stride(0) : 0;
}

}  // namespace normfuse
