// Interprets a table of operands: reads a call's arguments, checks them, and fills in a job.
// python/normfuse/runtime/checks.py is the other interpreter, and raises the same errors.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "launch/arguments.h"
#include "launch/overlap.h"
#include "spec/operands.h"

// Unrolled, a loop over a table folds each row's columns into the code.
#define NORMFUSE_EACH_ROW _Pragma("GCC unroll 64")

namespace normfuse {

inline std::string shown(double value) { return std::isnan(value) ? "nan" : text(value); }

inline void check_width(const Tensor& x) {
  if (x.dims() == 0) raise(kValueError, x.name, " has no dimensions, but must have at least one");
  if (x.width() > kMaxWidth)
    raise(kValueError, x.name, " has width ", x.width(), ", but may have at most ", kMaxWidth);
}

// Checks the tensor whose rows a call normalises.
inline void check_rows(const Tensor& x) {
  x.expect_dtype({kFloatDtypes});
  check_width(x);
}

// Can the aligned kernels, which move eight columns at once, serve this tensor?
inline bool is_aligned(const Tensor& tensor) {
  if (!tensor) return true;
  int64_t sizes = tensor.width();
  for (int dim = 0; dim + 1 < tensor.dims(); ++dim)
    sizes |= tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
  const uint64_t boundary = std::min(16, kVector * tensor.bytes());
  return sizes % kVector == 0 && tensor.column_stride() == 1 &&
         reinterpret_cast<uint64_t>(tensor.data) % boundary == 0;
}

template <class Table>
class Operands : public Table::Values {
 public:
  using Parameters = typename Table::Parameters;
  using Row = TensorRow<typename Table::Values, Parameters>;
  static constexpr int kTensors = std::size(Table::kTensors);

  // Calls visit(row, tensor) for each tensor that is given. An absent one costs a single test.
  template <class Visit>
  [[gnu::always_inline]] void for_each(Visit visit) const {
    NORMFUSE_EACH_ROW
    for (int i = 0; i < kTensors; ++i) {
      const Row& row = Table::kTensors[i];
      if (this->*row.value) visit(row, this->*row.value);
    }
  }

  // Of those that the job views.
  bool is_aligned() const {
    bool all = static_cast<int64_t>(this->group_size) % kVector == 0;
    for_each([&](const Row& row, const Tensor& tensor) {
      all = all && (!row.view || !row.is_vectorized || normfuse::is_aligned(tensor));
      if (row.shape == Shape::kTable) all = all && tensor.width() % (2 * kVector) == 0;
    });
    return all;
  }

  // The columns that share a norm.
  int64_t norm_width(int64_t width) const {
    return this->group_size ? static_cast<int64_t>(this->group_size) : width;
  }

  const char* suffix = "";  // on the names in errors

 protected:
  // All but the table's last positional argument, which the caller reads next.
  void read(Arguments& arguments, const char* tail_suffix) {
    NORMFUSE_EACH_ROW
    for (int i = 0; i < kTensors; ++i) {
      if (Table::kTensors[i].positional) read_tensor(i, arguments);
    }
    NORMFUSE_EACH_ROW
    for (const auto& row : Table::kScalars) {
      if (row.positional) this->*row.value = arguments.number(label(row));
    }
    if (arguments.has_tail()) read_tail(arguments, tail_suffix);
  }

  // The caller checks the tensors that a format describes, scratch space, and the shapes of the
  // experts and of a rotation. An owner's tensors have `owner_shape`, which differs only under a
  // sharded residual.
  void check(const Tensor& source, Sizes shape, Sizes owner_shape, Function function) const {
    check_company(function);
    const int64_t columns = weight_width(shape.width());
    // Others may take their dtype from a required tensor, so those come first.
    for_each([&](const Row& row, const Tensor& tensor) {
      if (row.required) check_tensor(row, tensor, source, shape, columns);
    });
    for_each([&](const Row& row, const Tensor& tensor) {
      if (!row.required)
        check_tensor(row, tensor, source, row.by_owner ? owner_shape : shape, columns);
    });
    NORMFUSE_EACH_ROW
    for (const auto& row : Table::kScalars) {
      const double value = this->*row.value;
      if (row.domain == Domain::kNotNegative && !(value >= 0 && value <= FLT_MAX)) {
        raise(kValueError, label(row), " is ", shown(value),
              ", but must be finite and not negative");
      }
      if (row.domain == Domain::kFinite && !(std::abs(value) <= FLT_MAX))
        raise(kValueError, label(row), " is ", shown(value), ", but must be finite");
    }
  }

  // An output may be exactly what its row says it replaces. `source` is null if none may be that.
  void add_to(OverlapCheck& overlaps, const Tensor* source, bool writes_scales,
              const Tensor* but = nullptr) const {
    for_each([&](const Row& row, const Tensor& tensor) {
      if (&tensor == but) return;
      if (row.written || (row.shape == Shape::kScales && writes_scales)) {
        overlaps.writes(tensor, at(row.replaces, source));
      } else {
        overlaps.reads(tensor);
      }
    });
  }

  // Those that say which operands are given.
  Flags given_flags() const {
    Flags flags = 0;
    for_each([&](const Row& row, const Tensor& tensor) {
      const bool is_wide = tensor.dtype == Dtype::kFp32 || tensor.dtype == Dtype::kI64;
      flags |= row.given_flag | (is_wide ? row.wide_flag : 0);
    });
    NORMFUSE_EACH_ROW
    for (const auto& row : Table::kScalars)
      flags |= this->*row.value != row.default_value ? row.given_flag : 0;
    return flags;
  }

  // The set of optional stages that a Triton kernel must have, for a job with these flags.
  static uint32_t stages_for(Flags flags) {
    uint32_t stages = 0, stage = 1;
    for (const Flags its_flags : kOptionalStageFlags) {
      if (flags & its_flags) stages |= stage;
      stage *= 2;
    }
    return stages;
  }

  // All but rows, heads and the views. The static scale is left to the caller, who checks it.
  Parameters job(int64_t width, Flags flags) const {
    Parameters job = {};
    job.set_flags(flags);
    job.width = static_cast<int32_t>(width);
    job.inverse_width = 1.0f / static_cast<float>(width);
    NORMFUSE_EACH_ROW
    for (const auto& row : Table::kScalars) {
      if (row.field)
        job.*row.field =
            row.domain == Domain::kStaticScale ? 1 : static_cast<float>(this->*row.value);
    }
    if (!this->weight) job.weight_offset = 1;  // the kernels read no weight as zeros
    return job;
  }

 private:
  template <class Scalar>
  Name label(const Scalar& row) const {
    return {row.label, *suffix && std::strchr(row.suffixes, *suffix) ? suffix : ""};
  }

  const Tensor* at(int index, const Tensor* source) const {
    return index == kSource      ? source
           : index == kNoOperand ? nullptr
                                 : &(this->*Table::kTensors[index].value);
  }

  void read_tensor(int index, Arguments& arguments) {
    const Row& row = Table::kTensors[index];
    Tensor& tensor = this->*row.value = arguments.optional_tensor({row.name, suffix});
    if (row.required) tensor.expect_given();
  }

  [[gnu::noinline]] void read_tail(const Arguments& arguments, const char* tail_suffix) {
    NORMFUSE_EACH_ROW
    for (int i = 0; i < kTensors; ++i) {
      if (Table::kTensors[i].positional) continue;
      if (auto one = arguments.named({Table::kTensors[i].name, tail_suffix})) read_tensor(i, *one);
    }
    NORMFUSE_EACH_ROW
    for (const auto& row : Table::kScalars) {
      if (row.positional) continue;
      auto one = arguments.named({row.name, tail_suffix});
      if (!one) continue;
      const int most = row.domain == Domain::kSwitch ? 1 : kMaxWidth;
      this->*row.value = row.field ? one->number(label(row)) : one->integer(label(row), 0, most);
    }
  }

  // May these operands be given to this function, and together?
  [[gnu::always_inline]] void check_company(Function function) const {
    uint32_t families = ~0u;
    Name narrowest = {""};
    auto admit = [&](const OperandRow& row, Name name) {
      if (row.refused_by & bit(function)) {
        raise(kValueError, name, " must be None in a ",
              function == Function::kDual ? "dual norm" : "collective");
      }
      if (row.needs != kNoOperand && !*at(row.needs, nullptr)) {
        raise(kValueError, name, " must be None when there is no ",
              Table::kTensors[row.needs].name);
      }
      if (!(families & row.families))
        raise(kValueError, name, " cannot be combined with ", narrowest);
      if (families & ~row.families) narrowest = name;
      families &= row.families;
    };
    for_each([&](const Row& row, const Tensor& tensor) { admit(row, tensor.name); });
    NORMFUSE_EACH_ROW
    for (const auto& row : Table::kScalars) {
      if (!row.positional && this->*row.value != row.default_value) admit(row, label(row));
    }
  }

  // With groups, a weight may have the width of one.
  int64_t weight_width(int64_t width) const {
    const int64_t group = norm_width(width);
    if (group == width) return width;
    if (width % group)
      raise(kValueError, "group_size is ", group, ", but must divide the width, which is ", width);
    if (this->rstd) raise(kValueError, this->rstd.name, " cannot be combined with group_size");
    const Tensor& weight = this->weight;
    if (weight && (weight.dims() != 1 || (weight.width() != width && weight.width() != group))) {
      raise(kValueError, weight.name, " has shape ", weight.shape(), ", but must have shape [",
            width, "] or [", group, "]");
    }
    return weight ? weight.width() : width;
  }

  [[gnu::always_inline]] void check_tensor(const Row& row, const Tensor& tensor,
                                           const Tensor& source, Sizes rows,
                                           int64_t columns) const {
    if (row.shape >= Shape::kValues) return;
    const Tensor* like = at(row.like, &source);
    tensor.expect_device(source.raw->device);
    tensor.expect_dtype({row.dtypes, !like ? Dtype::kOther : *like ? like->dtype : source.dtype});
    if (row.shape == Shape::kRows) tensor.expect_shape(rows);
    if (row.shape == Shape::kColumns) tensor.expect_shape({&columns, 1});
    if (row.shape == Shape::kPerRow) tensor.expect_shape({rows.at, rows.count - 1});
    if (row.shape == Shape::kOne) tensor.expect_one_element();
  }
};

}  // namespace normfuse
