// Turns tensors of any rank and strides into launches over [outer, inner] rows, with no copy.
// python/normfuse/runtime/rows.py is its twin.
#pragma once

#include <algorithm>

#include "epilogue/job.h"
#include "launch/tensor.h"

namespace normfuse {

// HIP limits a grid to 2^32 threads.
constexpr int64_t kMaxLaunchRows = 1 << 22;

// How a tensor follows the rows of x.
struct Follower {
  const Tensor* tensor;
  enum { kSameShape, kOnePerRow, kFlatRows, kNotAtAll } kind = kSameShape;
};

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

template <int kCount>
class RowSpace {
  struct Axis {
    int64_t size, stride[kCount];
  };

 public:
  // `shape` includes the width, and has no zero.
  RowSpace(Sizes shape, const Follower (&followers)[kCount]) : followers_(followers) {
    int64_t rows_inside = 1;
    for (int dim = shape.count - 2; dim >= 0; rows_inside *= shape.at[dim--]) {
      if (shape.at[dim] == 1) continue;
      Axis& axis = axes_[count_];
      axis.size = shape.at[dim];
      bool merges = count_ > 0;
      for (int i = 0; i < kCount; ++i) {
        const auto& [tensor, kind] = followers[i];
        axis.stride[i] = !*tensor || kind == Follower::kNotAtAll ? 0
                         : kind == Follower::kFlatRows           ? rows_inside * tensor->stride(0)
                                                                 : tensor->stride(dim);
        merges = merges && axis.stride[i] == axes_[count_ - 1].stride[i] * axes_[count_ - 1].size;
      }
      if (merges) axes_[count_ - 1].size *= axis.size;
      if (!merges) ++count_;
    }
    // The kernel takes the two longest axes, and the host loops over any others.
    if (count_ > 2)
      std::stable_sort(axes_, axes_ + count_,
                       [](const Axis& a, const Axis& b) { return a.size > b.size; });
    while (count_ < 2) axes_[count_++] = {1, {}};
  }

  bool is_one_launch() const {
    return count_ == 2 && axes_[0].size * axes_[1].size <= kMaxLaunchRows;
  }

  // Calls visit(rows, heads, operands) once for each launch.
  template <class Visit>
  void for_each_launch(Visit visit) const {
    const int64_t start[kCount] = {};
    walk(count_ - 1, start, 1, visit);
  }

 private:
  template <class Visit>
  void walk(int index, const int64_t (&start)[kCount], int64_t outer_rows, Visit& visit) const {
    const Axis& axis = axes_[index];
    const int64_t step = index == 0   ? kMaxLaunchRows
                         : index == 1 ? std::max<int64_t>(1, kMaxLaunchRows / axes_[0].size)
                                      : 1;
    for (int64_t at = 0; at < axis.size; at += step) {
      int64_t offset[kCount];
      for (int i = 0; i < kCount; ++i) offset[i] = start[i] + at * axis.stride[i];
      const int64_t taken = std::min(step, axis.size - at);
      if (index > 0) {
        walk(index - 1, offset, taken, visit);
        continue;
      }
      Operand operands[kCount];
      for (int i = 0; i < kCount; ++i) operands[i] = operand(i, offset[i]);
      visit(static_cast<int32_t>(outer_rows * taken), static_cast<int32_t>(taken), operands);
    }
  }

  Operand operand(int i, int64_t offset) const {
    const auto& [tensor, kind] = followers_[i];
    if (!*tensor) return {};
    const bool has_columns =
        kind != Follower::kOnePerRow && tensor->dims() > 0 && tensor->width() > 1;
    return {tensor->data + offset * tensor->bytes(), axes_[1].stride[i], axes_[0].stride[i],
            has_columns ? tensor->column_stride() : 0};
  }

  const Follower (&followers_)[kCount];
  Axis axes_[kMaxDims];  // innermost first
  int count_ = 0;
};

}  // namespace normfuse
