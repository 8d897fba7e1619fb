// The epilogue of a persistent kernel, whose CTA takes many rows of one job in turn. They share the
// work on the weight, and each is loaded while the one before it is finished.
#pragma once

#include "epilogue/epilogue.h"

namespace normfuse {

template <class R>
class ManyRows : Epilogue<R> {
  using T = typename R::T;
  static constexpr int kVectors = R::kVectors;
  // Small groups have many column-major scales, and each costs the L2 a write. So a CTA takes four
  // neighbouring rows, and stores theirs together.
  static constexpr bool kMayTakeFours = R::always_has(kHasScaleGroup);

 public:
  NORMFUSE_DEVICE ManyRows(const Job& job, typename R::Cluster& cluster)
      : Epilogue<R>(job, cluster, 0, 0) {}

  // This CTA's share of the rows.
  NORMFUSE_DEVICE void run(int cta, int ctas) {
    const int rows = this->job_.heads;
    const int span = takes_fours(ctas) ? 4 : 1, first = span * cta;
    auto after = [&](int row) {
      return row + 1 + ((row + 1) & (span - 1) ? 0 : span * (ctas - 1));
    };
    prefetch(first), prefetch(after(first));
    gpu::wait_for_producers();
    load(first);
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v)
      this->weights_[v] = this->weight_.load_if(this->has(kHasWeight), column(v));
    this->quantizer_.load_scale();
    pad(cta, ctas);
    this->prepare_factors(), this->quantizer_.invert_static_scale();
    NORMFUSE_ROLLED
    for (int row = first, next; row < rows; row = next) {
      add(row);
      next = after(row);
      next < rows ? load(next) : gpu::release_dependents();
      prefetch(after(next));
      finish(row, span == 4 && (row | 3) < rows);
    }
  }

 private:
  // Fours share out the rows less evenly. That pays from 6 rows to a CTA in groups of 32, and from
  // 12 in groups of 64.
  NORMFUSE_DEVICE bool takes_fours(int ctas) const {
    return kMayTakeFours && this->job_.heads >= (3 * ctas << this->job_.scale_shift) / 16 &&
           this->quantizer_.layout().starts_four_rows();
  }

  NORMFUSE_DEVICE int column(int v) const { return this->cluster_.column(0, v); }

  NORMFUSE_DEVICE Row<R::kFit> row_of(const View& view, int row) const {
    return {view, 0, row, this->job_.width, T::kBytes};
  }

  NORMFUSE_DEVICE void prefetch(int row) const {
    if (gpu::thread() || row >= this->job_.heads) return;
    const int bytes = this->job_.width * T::kBytes;
    gpu::prefetch_span(row_of(this->job_.x, row).at(0), bytes);
    if (this->has(kHasResidual)) gpu::prefetch_span(row_of(this->job_.residual, row).at(0), bytes);
  }

  // Before the main loop, to keep that short. Unless every row has some, only the last rows have.
  NORMFUSE_DEVICE void pad(int first, int step) {
    const int rows = this->job_.heads;
    const int start = this->job_.row_scales % 4 ? 0 : rows - kSwizzleRows;
    if (!this->has(kHasSwizzled | kPackedScales | kHasPadScales | kHasPadValues)) return;
    NORMFUSE_ROLLED
    for (int row = first; row < rows; row += step) {
      if (row < start) continue;
      this->quantizer_.move_to(0, row, column(0));
      this->write_padding();
    }
  }

  NORMFUSE_DEVICE void load(int row) {
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      x_[v] = row_of(this->job_.x, row).load(column(v));
      residual_[v] = this->has(kHasResidual) ? row_of(this->job_.residual, row).load(column(v))
                                             : negative_zeros(T::kBytes);
    }
  }

  NORMFUSE_DEVICE void add(int row) {
    this->residual_out_ = row_of(this->job_.residual_out, row);
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v)
      this->u_[v] = this->stage_add(unpack<T>(x_[v]), residual_[v], {}, column(v), true);
  }

  NORMFUSE_DEVICE void finish(int row, bool is_one_of_four) {
    this->quantizer_.move_to(0, row, column(0));
    this->find_rstd(this->u_, 0, 1, this->job_.eps, this->rstd_value_, false, [] {});
    Floats y[kVectors];
    this->find_results(0, y);
    if (this->has(kScalePerRow)) this->find_row_scale(amax_bits(y));
    this->quantizer_.stage_quantize(column(0), y, [&](float* target, float scale) {
      scales_ = {{scales_.word[1], scales_.word[2], scales_.word[3], gpu::as_bits(scale)}};
      if (!is_one_of_four) *target = scale;
      gpu::store_if(is_one_of_four && row % 4 == 3, target - 3, scales_);
    });
    this->finish_row();
  }

  Packed x_[kVectors] = {}, residual_[kVectors] = {};
  Quad scales_ = {};  // of the last four rows
};

}  // namespace normfuse
