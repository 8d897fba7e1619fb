// Turns tensors of any rank and strides into launches over [outer, inner] rows, with no copy.
// python/normfuse/runtime/rows.py is its twin.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "launch/operands.h"

namespace normfuse {

template <class Table>
class RowSpace {
  using Parameters = typename Table::Parameters;
  static constexpr int kMostTensors = 2 + Operands<Table>::kTensors;

  // How a tensor follows the rows of the source.
  enum Kind {
    kSameShape,
    kOnePerRow,
    kFlatRows,
    kPerToken,
    kPerAxisAndToken,
    kLookedUp,
    kNotAtAll,
    kPlaces  // of the scales, with no tensor
  };

  struct Follower {
    const Tensor* tensor;
    View Parameters::* view;
    Kind kind;
  };

  struct Axis {
    int64_t size, stride[kMostTensors];
  };

 public:
  // `shape` has elements, and is the source's unless the job looks its rows up. `job` has all but
  // rows, heads and the views. A row has `groups` norms, each of which is a row to the kernel.
  RowSpace(const Tensor& source, View Parameters::* view, Sizes shape,
           const Operands<Table>& operands, const Parameters& job, int64_t groups = 1)
      : job_(job), groups_(groups) {
    const Flags flags = job.get_flags();
    followers_[tensors_++] = {&source, view, flags & kHasExpertIndex ? kLookedUp : kSameShape};
    operands.for_each([&](const auto& row, const Tensor& tensor) {
      if (row.view) followers_[tensors_++] = {&tensor, row.view, kind_of(row.shape, flags)};
    });
    if constexpr (std::is_same_v<Parameters, Job>) {
      if (flags & (kComputedScaleFlags | kHasPadValues))
        followers_[tensors_++] = {nullptr, &Job::place, kPlaces};
      group_scales_ = job.row_scales / groups;
    }
    if (groups > 1) add_group_axis();
    find_axes(shape);
  }

  bool is_one_launch() const {
    return count_ == 2 && axes_[0].size * axes_[1].size <= kMaxLaunchRows;
  }

  // Calls visit(job) once for each launch.
  template <class Visit>
  void for_each_job(Visit visit) {
    const int64_t start[kMostTensors] = {};
    walk(count_ - 1, start, 1, visit);
  }

 private:
  static Kind kind_of(Shape shape, Flags flags) {
    switch (shape) {
      case Shape::kColumns:
      case Shape::kOne:
      case Shape::kPairs: return kNotAtAll;
      case Shape::kPerRow: return kOnePerRow;
      case Shape::kScales: return flags & kComputedScaleFlags ? kLookedUp : kNotAtAll;
      case Shape::kValues: return flags & kHasPadValues ? kFlatRows : kSameShape;
      case Shape::kTable: return kLookedUp;
      case Shape::kPositions: return flags & kHasAxes ? kPerAxisAndToken : kPerToken;
      default: return kSameShape;
    }
  }

  // A tensor that spans the row has a share for each group. One group's weight, or a static scale,
  // serves them all.
  bool spans_groups(int i) const {
    if (followers_[i].kind == kOnePerRow || followers_[i].kind == kLookedUp) return false;
    return followers_[i].kind != kNotAtAll || followers_[i].tensor->elements > job_.width;
  }

  void add_group_axis() {
    Axis& axis = axes_[count_++];
    axis.size = groups_;
    for (int i = 0; i < tensors_; ++i) {
      const Tensor* tensor = followers_[i].tensor;
      axis.stride[i] = !tensor           ? group_scales_
                       : spans_groups(i) ? tensor->width() / groups_ * tensor->column_stride()
                                         : 0;
    }
  }

  static int64_t stride_of(const Follower& f, int dim, bool is_heads, int64_t rows_inside) {
    if (f.kind <= kOnePerRow) return f.tensor->stride(dim);
    if (f.kind == kFlatRows) return rows_inside * f.tensor->stride(0);
    if (f.kind == kPlaces) return rows_inside << kPlaceShift;
    if (f.kind >= kLookedUp || is_heads) return 0;
    return f.tensor->stride(dim + (f.kind == kPerAxisAndToken));
  }

  void find_axes(Sizes shape) {
    int64_t rows_inside = 1;
    for (int dim = shape.count - 2; dim >= 0; rows_inside *= shape.at[dim--]) {
      if (shape.at[dim] == 1) continue;
      Axis& axis = axes_[count_];
      axis.size = shape.at[dim];
      bool merges = count_ > 0;
      for (int i = 0; i < tensors_; ++i) {
        axis.stride[i] = stride_of(followers_[i], dim, dim == shape.count - 2, rows_inside);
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

  template <class Visit>
  void walk(int index, const int64_t* start, int64_t outer_rows, Visit& visit) {
    const Axis& axis = axes_[index];
    const int64_t step = index == 0   ? kMaxLaunchRows
                         : index == 1 ? std::max<int64_t>(1, kMaxLaunchRows / axes_[0].size)
                                      : 1;
    for (int64_t at = 0; at < axis.size; at += step) {
      int64_t offset[kMostTensors];
      for (int i = 0; i < tensors_; ++i) offset[i] = start[i] + at * axis.stride[i];
      const int64_t taken = std::min(step, axis.size - at);
      if (index > 0) {
        walk(index - 1, offset, taken, visit);
        continue;
      }
      job_.rows = static_cast<int32_t>(outer_rows * taken);
      job_.heads = static_cast<int32_t>(taken);
      for (int i = 0; i < tensors_; ++i) job_.*followers_[i].view = view_of(i, offset[i]);
      visit(std::as_const(job_));
    }
  }

  View view_of(int i, int64_t offset) const {
    const Kind kind = followers_[i].kind;
    if (kind == kPlaces)
      return {reinterpret_cast<void*>(offset), axes_[1].stride[i], axes_[0].stride[i], 0};
    const Tensor& tensor = *followers_[i].tensor;
    const int across = kind == kPerAxisAndToken ? 0 : tensor.dims() - 1;
    const bool has_columns = kind != kOnePerRow && kind != kPerToken && across >= 0 &&
                             tensor.size(across) > (spans_groups(i) ? groups_ : 1);
    const bool has_own_rows = kind == kLookedUp && tensor.size(0) > 1;
    return {tensor.data + offset * tensor.bytes(), axes_[1].stride[i],
            has_own_rows ? tensor.stride(0) : axes_[0].stride[i],
            has_columns ? tensor.stride(across) : 0};
  }

  Parameters job_;
  int64_t groups_, group_scales_ = 0;
  Follower followers_[kMostTensors];
  Axis axes_[kMaxDims];  // innermost first
  int tensors_ = 0, count_ = 0;
};

}  // namespace normfuse
