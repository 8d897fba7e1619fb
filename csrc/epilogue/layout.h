// Where scales go in each layout, and the zeros that pad it. It is the twin of
// python/normfuse/kernels/layouts.py.
#pragma once

#include "epilogue/vector.h"

namespace normfuse {

// For one row of a job.
template <class R>
class ScaleLayout {
 public:
  NORMFUSE_DEVICE ScaleLayout(const Job& job, int outer, int inner) : job_(job) {
    move_to(outer, inner);
  }

  NORMFUSE_DEVICE void move_to(int outer, int inner) {
    const uint64_t place = reinterpret_cast<uint64_t>(job_.place.data) + outer * job_.place.outer +
                           inner * job_.place.inner;
    row_ = place >> kPlaceShift;
    first_ = place % (1 << kPlaceShift);
  }

  // Of a scale, where `index` counts from the row's first.
  NORMFUSE_DEVICE uint8_t* at(int index) const {
    const uint32_t column = first_ + index;
    uint8_t* bytes = static_cast<uint8_t*>(job_.scales.data);
    if (has(kHasSwizzled)) {
      const uint32_t in_tiles = column / 4 * 512 + row_ % 32 * 16 + row_ / 32 % 4 * 4 + column % 4;
      return bytes + row_ / kSwizzleRows * (fours() * 512) + in_tiles;
    }
    if (has(kMxScales | kFp4))
      return bytes + row_ * job_.scales.inner + column * job_.scales.column;
    const int shift = has(kPackedScales) ? 2 : 0;
    return reinterpret_cast<uint8_t*>(&word_at(row_, column >> shift)) + column % (1 << shift);
  }

  // Whether each fp32 scale of this row starts 16 aligned bytes, which the next three rows fill.
  NORMFUSE_DEVICE bool starts_four_rows() const {
    return job_.place.inner == int64_t{1} << kPlaceShift && job_.scales.inner == 1 &&
           job_.scales.column % 4 == 0 && reinterpret_cast<uint64_t>(at(0)) % 16 == 0;
  }

  // The row's threads share the work. `values` is the row's own.
  NORMFUSE_DEVICE void write_padding(const Row<R::kFit>& values, int thread, int threads) const {
    const bool leads = first_ == 0;
    if (has(kHasSwizzled | kPackedScales) && leads && thread < (-job_.row_scales & 3))
      *at(job_.row_scales + thread) = 0;
    if (has(kHasSwizzled) && leads) pad_last_tiles(thread, threads);
    if (!has(kHasPadScales | kHasPadValues) || int64_t(row_) + 1 != job_.all_rows) return;
    const int words = has(kPackedScales) ? fours() : job_.row_scales;
    NORMFUSE_ROLLED
    for (int extra = 1; (row_ + extra) % kPaddedRows; ++extra) {
      NORMFUSE_ROLLED
      for (int word = thread; has(kHasPadScales) && leads && word < words; word += threads)
        word_at(row_ + extra, word) = 0;
      NORMFUSE_ROLLED
      for (int column = thread; has(kHasPadValues) && column < job_.width; column += threads)
        values.at(column)[extra * job_.values_stride] = 0;
    }
  }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE uint32_t fours() const { return (job_.row_scales + 3u) / 4; }

  NORMFUSE_DEVICE uint32_t& word_at(int64_t row, int column) const {
    return static_cast<uint32_t*>(
        job_.scales.data)[row * job_.scales.inner + column * job_.scales.column];
  }

  // The rows of the last swizzled tiles share the work of zeroing those tiles' other rows.
  NORMFUSE_DEVICE void pad_last_tiles(int thread, int threads) const {
    const uint64_t tile = row_ / kSwizzleRows;
    if (tile != uint64_t(job_.all_rows) / kSwizzleRows) return;
    const uint32_t used = uint32_t(job_.all_rows) % kSwizzleRows, words = fours() * kSwizzleRows;
    uint32_t* tiles = static_cast<uint32_t*>(job_.scales.data) + tile * words;
    NORMFUSE_ROLLED
    for (uint32_t word = row_ % kSwizzleRows * threads + thread; word < words;
         word += used * threads) {
      if (word % 4 * 32 + word / 4 % 32 >= used) tiles[word] = 0;
    }
  }

  const Job& job_;
  uint64_t row_;    // in the whole call
  uint32_t first_;  // the column of its first scale, which is not 0 in a later group of a norm
};

}  // namespace normfuse
