// A named view of a DLPack tensor, and the checks of one tensor by itself.
// python/normfuse/checks.py raises the same errors, word for word.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "launch/error.h"

namespace normfuse {

constexpr int kMaxDims = 64;

enum class Dtype : uint8_t { kBf16, kFp16, kFp32, kE4m3, kE5m2, kE4m3Fnuz, kE5m2Fnuz, kOther };

Dtype dtype_of(DLDataType type);
const char* dtype_name(Dtype dtype);
inline int bytes_of(Dtype dtype) {
  return dtype == Dtype::kFp32 ? 4 : dtype <= Dtype::kFp16 ? 2 : 1;
}

// "weight" and "2" print as weight2.
struct Name {
  const char* stem;
  const char* suffix = "";
};

struct Sizes {
  const int64_t* at;
  int count;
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
  void expect_dtype(std::initializer_list<Dtype> allowed) const;
  void expect_device(DLDevice device) const;
  void expect_shape(Sizes wanted) const;

  // Checks device, dtype and shape, if the tensor is there.
  void expect(DLDevice device, std::initializer_list<Dtype> allowed, Sizes wanted) const {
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
  int64_t compact_stride(int dim) const;
};

}  // namespace normfuse
