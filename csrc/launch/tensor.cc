#include "launch/tensor.h"

#include <algorithm>
#include <vector>

#include "platform/driver.h"

namespace normfuse {
namespace {

// Sizes and spans stay far enough below 2^63 that no sum of a few of them can overflow.
constexpr int64_t kLargestSpan = int64_t{1} << 56;

// No memory lies below this. A view of a tensor with no data has its offset for an address.
constexpr uint64_t kLowestAddress = 1 << 16;

std::string spelled(DLDataType type) {
  if (dtype_of(type) != Dtype::kOther) return row_of(dtype_of(type)).name;
  const char* families[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  const std::string lanes = type.lanes == 1 ? "" : text("x", type.lanes);
  if (type.code == kDLBool) return "bool" + lanes;
  if (type.code > kDLComplex) return text("DLPack code ", int{type.code}, lanes);
  return text(families[type.code], int{type.bits}, lanes);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Name name) {
  return stream << name.stem << name.suffix;
}

std::ostream& operator<<(std::ostream& stream, Sizes sizes) {
  stream << "[";
  for (int i = 0; i < sizes.count; ++i) stream << (i ? ", " : "") << sizes.at[i];
  return stream << "]";
}

// As torch names them: it calls AMD's GPUs cuda too.
std::string spelled(DLDevice device) {
  if (is_gpu(device)) return text("cuda:", device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return "cpu";
  return text("DLPack device type ", static_cast<int>(device.device_type));
}

Tensor::Tensor(Name name, const DLTensor& tensor)
    : name(name), raw(&tensor), dtype(dtype_of(tensor.dtype)) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxDims) {
    raise(kValueError, name, " has ", tensor.ndim, " dimensions, but may have at most ", kMaxDims);
  }
  if (tensor.ndim > 0 && !tensor.shape) raise(kValueError, name, " has dimensions but no shape");
  int64_t count = 1;
  bool empty = false;
  for (int dim = 0; dim < dims(); ++dim) {
    empty |= size(dim) == 0;
    if (size(dim) < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size(dim), 1), &count) ||
        count > kLargestSpan) {
      raise(kValueError, name, " has the impossible shape ", shape());
    }
  }
  const uint64_t address = reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
  data = reinterpret_cast<char*>(address);
  if (empty) return;

  elements = count;
  int64_t below = 0, above = 0;
  for (int dim = 0; dim < dims(); ++dim) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(size(dim) - 1, stride(dim), &reach) ||
        __builtin_mul_overflow(reach, int64_t{bytes()}, &reach) || reach > kLargestSpan ||
        reach < -kLargestSpan || (reach < 0 ? below -= reach : above += reach) > kLargestSpan) {
      raise(kValueError, name, " has strides that reach beyond any memory");
    }
  }
  first_byte = address - below;
  end_byte = address + above + bytes();
  if (reinterpret_cast<uint64_t>(tensor.data) < kLowestAddress)
    raise(kValueError, name, " has elements but no data");
  if (first_byte > address || end_byte < address)
    raise(kValueError, name, " has strides that reach beyond any memory");
  if (dtype != Dtype::kOther && address & (bytes() - 1)) {
    raise(kValueError, name, " starts at an address that is no multiple of its element size");
  }
}

int64_t Tensor::compact_stride(int dim) const {
  int64_t stride = 1;
  while (++dim < dims()) stride *= size(dim);
  return stride;
}

void Tensor::expect_given() const {
  if (!raw) raise(kTypeError, name, " must be a tensor, not None");
}

void Tensor::expect_absent(const char* because) const {
  if (raw) raise(kValueError, name, " must be None ", because);
}

void Tensor::refuse_dtype(Allowed allowed) const {
  std::vector<Dtype> distinct;
  if (allowed.like != Dtype::kOther) distinct.push_back(allowed.like);
  for (uint32_t rest = allowed.others & ~bit(allowed.like); rest; rest &= rest - 1)
    distinct.push_back(static_cast<Dtype>(__builtin_ctz(rest)));
  std::string list;
  for (size_t i = 0; i < distinct.size(); ++i) {
    list += text(i == 0 ? "" : i + 1 < distinct.size() ? ", " : " or ", row_of(distinct[i]).name);
  }
  raise(kTypeError, name, " has dtype ", spelled(raw->dtype), ", but must be ", list);
}

void Tensor::expect_device(DLDevice device) const {
  if (raw->device.device_type == device.device_type && raw->device.device_id == device.device_id)
    return;
  raise(kValueError, name, " is on ", spelled(raw->device), ", but must be on ", spelled(device));
}

void Tensor::expect_shape(Sizes wanted) const {
  if (dims() == wanted.count && std::equal(wanted.at, wanted.at + wanted.count, raw->shape)) return;
  raise(kValueError, name, " has shape ", shape(), ", but must have shape ", wanted);
}

void Tensor::expect_one_element() const {
  if (elements != 1) raise(kValueError, name, " has ", elements, " elements, but must have one");
}

}  // namespace normfuse
