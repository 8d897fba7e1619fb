// A named view of a DLPack tensor, and the checks of one tensor by itself.
// python/normfuse/runtime/expect.py raises the same errors, word for word.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <functional>
#include <numeric>
#include <ostream>

#include "launch/error.h"
#include "spec/dtypes.h"
#include "spec/jobs.h"

namespace normfuse {

struct DtypeRow {
  const char* name;
  int bytes, lanes;  // and numbers, in one element
  double largest;    // of a quantised element
  Flags flag;
};
extern const DtypeRow kDtypes[];

inline const DtypeRow& row_of(Dtype dtype) { return kDtypes[static_cast<int>(dtype)]; }

// A set has one bit for each member of its enum.
template <class Enum>
constexpr uint32_t bit(Enum member) {
  return 1u << static_cast<int>(member);
}

// A tensor may have the dtype that it is `like`, or one of `others`.
struct Allowed {
  uint32_t others;
  Dtype like = Dtype::kOther;
};

inline Allowed only(Dtype dtype) { return {0, dtype}; }

// "weight" and "2" print as weight2.
struct Name {
  const char* stem;
  const char* suffix = "";
};

struct Sizes {
  const int64_t* at;
  int count;

  int64_t width() const { return at[count - 1]; }
  int64_t rows() const {
    return std::accumulate(at, at + count - 1, int64_t{1}, std::multiplies{});
  }
};

std::ostream& operator<<(std::ostream& stream, Name name);
std::ostream& operator<<(std::ostream& stream, Sizes sizes);
std::string spelled(DLDevice device);

struct Tensor {
  Tensor(Name name = {""}) : name(name) {}    // absent
  Tensor(Name name, const DLTensor& tensor);  // refuses a malformed one

  explicit operator bool() const { return raw != nullptr; }
  int dims() const { return raw->ndim; }
  Sizes shape() const { return {raw->shape, raw->ndim}; }
  int64_t size(int dim) const { return raw->shape[dim]; }
  int64_t width() const { return size(dims() - 1); }
  int64_t stride(int dim) const { return raw->strides ? raw->strides[dim] : compact_stride(dim); }
  int64_t column_stride() const { return stride(dims() - 1); }
  int bytes() const { return (raw->dtype.bits + 7) / 8; }

  Tensor renamed(Name other) const {
    Tensor copy = *this;
    copy.name = other;
    return copy;
  }

  void expect_given() const;
  void expect_absent(const char* because) const;
  void expect_dtype(Allowed allowed) const {
    if (dtype == Dtype::kOther || (dtype != allowed.like && !(allowed.others & bit(dtype))))
      refuse_dtype(allowed);
  }
  void expect_device(DLDevice device) const;
  void expect_shape(Sizes wanted) const;
  void expect_one_element() const;

  // Checks device, dtype and shape, if the tensor is there.
  void expect(DLDevice device, Allowed allowed, Sizes wanted) const {
    if (!raw) return;
    expect_device(device);
    expect_dtype(allowed);
    expect_shape(wanted);
  }

  Name name;
  const DLTensor* raw = nullptr;
  char* data = nullptr;
  Dtype dtype = Dtype::kOther;
  int64_t elements = 0;
  uint64_t first_byte = 0, end_byte = 0;  // the span of addresses that it touches

 private:
  [[noreturn]] void refuse_dtype(Allowed allowed) const;
  int64_t compact_stride(int dim) const;
};

}  // namespace normfuse
