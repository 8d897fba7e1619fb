// The last stage of the epilogue: each format's scales. It is the twin of
// python/normfuse/kernels/quantize.py.
#pragma once

#include "epilogue/cluster.h"
#include "epilogue/convert.h"
#include "epilogue/layout.h"

namespace normfuse {

NORMFUSE_DEVICE uint32_t amax_bits(const Floats& y) {
  float amax = gpu::larger_magnitude(y.at[0], y.at[1]);
  NORMFUSE_UNROLL
  for (int i = 2; i < kVector; i += 2)
    amax = gpu::larger_magnitude(amax, gpu::larger_magnitude(y.at[i], y.at[i + 1]));
  return gpu::as_bits(amax);
}

template <int kCount>
NORMFUSE_DEVICE uint32_t amax_bits(const Floats (&y)[kCount]) {
  uint32_t each[kCount];
  NORMFUSE_UNROLL
  for (int v = 0; v < kCount; ++v) each[v] = amax_bits(y[v]);
  return tree<kCount>(each, Larger{});
}

struct StoreAtOnce {
  NORMFUSE_DEVICE void operator()(float* target, float scale) const { *target = scale; }
};

// For one row of a job.
template <class R>
class Quantizer {
  static constexpr uint32_t kInfinity = 0x7F800000, kMantissa = 0x007FFFFF;

  // A thread's neighbouring vectors are quantised together. NVFP4 has two groups in a run of four.
  static constexpr int kRun = R::Cluster::kRun, kHalves = kRun > 2 ? 2 : 1;
  // Then a thread has one scale's address, which it can work out while it waits.
  static constexpr bool kHasOneRun = kRun == R::kVectors && !R::kLoops;

  struct Scale {
    uint32_t code;
    float inverse;
  };

 public:
  // `column` is this thread's first.
  NORMFUSE_DEVICE Quantizer(const Job& job, int outer, int inner, int column)
      : job_(job),
        values_(job.quantized, outer, inner, bytes_before(job.width), 1),
        layout_(job, outer, inner) {
    find_own_scale(column);
  }

  NORMFUSE_DEVICE uint32_t materialize(int column) {
    const bool has_scale = kHasOneRun && R::may_have(kScalePerBlock);
    return values_.materialize(bytes_before(column)) & (has_scale ? materialized(own_scale_) : ~0u);
  }

  // For another row of the same job, with the same given scale.
  NORMFUSE_DEVICE void move_to(int outer, int inner, int column) {
    values_ = {job_.quantized, outer, inner, values_.width, 1};
    layout_.move_to(outer, inner);
    find_own_scale(column);
  }

  // The static scale, or NVFP4's global one.
  NORMFUSE_DEVICE void load_scale() {
    const void* given = has(kHasGlobalScale)             ? job_.global_scale.data
                        : is_static() && has(kHasScales) ? job_.scales.data
                                                         : nullptr;
    if (is_static() || has(kFp4))
      scale_ = given ? *static_cast<const float*>(given) : job_.static_scale;
  }

  NORMFUSE_DEVICE void invert_static_scale() {
    if (is_static()) inverse_ = gpu::divide(1.0f, scale_);
  }

  NORMFUSE_DEVICE void set_row_amax(uint32_t amax) {
    scale_ = float_scale(amax);
    inverse_ = gpu::divide(1.0f, scale_);
  }

  NORMFUSE_DEVICE void store_row_scale() const {
    *reinterpret_cast<float*>(layout_.at(0)) = scale_;
  }

  NORMFUSE_DEVICE void write_padding(int thread, int threads) const {
    if (job_.width) layout_.write_padding(values_, thread, threads);
  }

  NORMFUSE_DEVICE const ScaleLayout<R>& layout() const { return layout_; }

  // The run of vectors from `column` on. Every lane of the warp must call it.
  // store_scale(target, scale) is given each fp32 block scale that this thread must store.
  template <class Store = StoreAtOnce>
  NORMFUSE_DEVICE void stage_quantize(int column, Floats (&y)[kRun], Store store_scale = {}) const {
    float inverses[kHalves];
    if (has(kScalePerBlock)) {
      find_block_scales(column, y, inverses, store_scale);
    } else {
      inverses[0] = inverses[kHalves - 1] = R::kLoops ? gpu::divide(1.0f, scale_) : inverse_;
    }
    auto convert = [&](auto to) {
      Packed bytes = {};
      NORMFUSE_UNROLL
      for (int v = 0; v < kRun; ++v) {
        const Packed own = to(y[v], inverses[v * kHalves / kRun]);
        bytes.word(2 * v) = own.word(0), bytes.word(2 * v + 1) = own.word(1);
      }
      store(column, bytes);
    };
    if (has(kFp4)) {
      store_fp4(column / 2, y, inverses);
    } else if (has(kInt8)) {
      convert([&](const Floats& f, float by) { return to_int8(quotients(f, by)); });
    } else if (has(kFp8E5m2)) {
      convert([&](Floats f, float by) { return f *= by, to_fp8<true>(f, job_.largest); });
    } else if (gpu::kFnuz && has(kMxScales)) {
      convert([&](Floats f, float by) { return f *= by, to_fp8<false, true>(f, job_.largest); });
    } else {
      convert([&](Floats f, float by) { return f *= by, to_fp8<false>(f, job_.largest); });
    }
  }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE bool is_static() const { return has(kHasQuantized) && !has(kComputedScaleFlags); }
  NORMFUSE_DEVICE int bytes_before(int column) const { return column >> has(kFp4); }

  NORMFUSE_DEVICE void find_own_scale(int column) {
    if (kHasOneRun && has(kScalePerBlock)) own_scale_ = layout_.at(column >> scale_shift());
  }

  // A constant, where the recipe has one format.
  NORMFUSE_DEVICE int scale_shift() const {
    if (!R::may_have(kMxScales | kFp4 | kHasScaleGroup)) return __builtin_ctz(kScaleBlock);
    if (R::always_has(kMxScales)) return __builtin_ctz(kMxBlock);
    if (R::always_has(kFp4) && !R::may_have(kMxScales)) return __builtin_ctz(kNvfp4Block);
    return job_.scale_shift;
  }

  NORMFUSE_DEVICE uint32_t over_group(uint32_t own) const {
    uint32_t amax[1] = {own};
    if constexpr (R::may_have(kMxScales | kFp4 | kHasScaleGroup)) {
      NORMFUSE_UNROLL
      for (int lanes = 1; lanes * kRun * kVector < kScaleBlock; lanes *= 2) {
        if (lanes * kRun * kVector >> scale_shift()) break;
        amax[0] = Larger{}(amax[0], gpu::shuffle_xor(amax[0], lanes));
      }
    } else {
      tree_over_lanes<kScaleBlock / (kRun * kVector)>(amax, Larger{});
    }
    return amax[0];
  }

  NORMFUSE_DEVICE float float_scale(uint32_t amax) const {
    if (has(kHasAmaxLimit) && gpu::as_float(amax) > job_.amax_limit)
      amax = gpu::as_bits(job_.amax_limit);
    float scale =
        gpu::divide(gpu::as_float(Larger{}(amax, gpu::as_bits(kSmallestAmax))), job_.largest);
    if (scale < job_.least_scale) scale = job_.least_scale;
    if (!has(kPowerOfTwo | kPackedScales) || scale != scale) return scale;
    return gpu::as_float((gpu::as_bits(scale) + kMantissa) & kInfinity);
  }

  // The exponent of amax / largest, rounded up. It needs no division: the quotient's mantissa is
  // zero only if the two have the same one.
  NORMFUSE_DEVICE Scale mx_scale(uint32_t amax) const {
    const float largest = has(kFp4) ? 6.0f : 448.0f;
    const int raised = int(amax - gpu::as_bits(largest) + (127 << 23 | kMantissa)) >> 23;
    const uint32_t exponent = amax <= uint32_t(largest / 2) ? 0 : raised > 1 ? raised : 1;
    if (amax < kInfinity) return {exponent, gpu::as_float((254 - exponent) << 23)};
    return amax == kInfinity ? Scale{254, 0x1p-127f} : Scale{255, not_a_number()};
  }

  // Its inverse is 0 if it is 0 or NaN.
  NORMFUSE_DEVICE Scale nvfp4_scale(uint32_t amax) const {
    const float wanted = scale_ * gpu::divide(gpu::as_float(amax), job_.largest);
    const uint32_t code = to_fp8_pair<false, true>(wanted, 0.0f, 448.0f) & 0xFF;
    const bool is_usable = code != 0 && code < 0x7F;
    const float inverse = gpu::divide(scale_, is_usable ? gpu::as_float(code << 20) * 0x1p120f : 1);
    return {amax > kInfinity ? 0x7F : code, is_usable ? inverse : 0.0f};
  }

  // Stores them, and gives what multiplies each half of the run.
  template <class Store>
  NORMFUSE_DEVICE void find_block_scales(int column, const Floats (&y)[kRun],
                                         float (&inverses)[kHalves], Store store_scale) const {
    uint32_t amax[kRun];
    NORMFUSE_UNROLL
    for (int v = 0; v < kRun; ++v) amax[v] = amax_bits(y[v]);
    const int index = column >> scale_shift();
    const bool stores = column == index << scale_shift() && column < job_.width;
    uint8_t* target = kHasOneRun ? own_scale_ : layout_.at(index);
    if (has(kFp4) && !has(kMxScales)) {
      // The L2 takes as long over a byte as over a sector, so neighbours share one store.
      const bool pairs = kHalves == 2 && has(kHasSwizzled);
      uint32_t codes = 0;
      NORMFUSE_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const uint32_t own = tree<kRun / kHalves>(amax + half * kRun / kHalves, Larger{});
        const Scale scale = nvfp4_scale(kRun > 1 ? own : over_group(own));
        if (stores && !pairs) target[half * job_.scales.column] = uint8_t(scale.code);
        codes |= scale.code << 8 * half;
        inverses[half] = scale.inverse;
      }
      if (stores && pairs) *reinterpret_cast<uint16_t*>(target) = uint16_t(codes);
      return;
    }
    const uint32_t largest = over_group(tree<kRun>(amax, Larger{}));
    Scale scale;
    if (has(kMxScales)) {
      scale = mx_scale(largest);
    } else {
      const float number = float_scale(largest);
      if (stores && !has(kPackedScales)) store_scale(reinterpret_cast<float*>(target), number);
      scale = {gpu::as_bits(number) >> 23, gpu::divide(1.0f, number)};
    }
    if (stores && has(kMxScales | kPackedScales)) *target = uint8_t(scale.code);
    inverses[0] = inverses[kHalves - 1] = scale.inverse;
  }

  // y / scale as a division rounds it, within INT8's range: there ties are common.
  NORMFUSE_DEVICE Floats quotients(Floats y, float inverse) const {
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      float near = y.at[i] * inverse;
      if (!R::always_has(kScalePerRow)) near = gpu::min(gpu::max(near, -256.0f), 256.0f);
      y.at[i] = gpu::fma(gpu::fma(near, -scale_, y.at[i]), inverse, near);
    }
    return y;
  }

  NORMFUSE_DEVICE void store(int column, const Packed& bytes) const {
    if constexpr (kRun == 1) {
      values_.store(column, bytes);
    } else {
      NORMFUSE_UNROLL
      for (int i = 0; i < kRun / 2; ++i)
        gpu::store_if(values_.holds(column), values_.at(column) + 16 * i, bytes.quad[i]);
    }
  }

  NORMFUSE_DEVICE void store_fp4(int byte, Floats (&y)[kRun],
                                 const float (&inverses)[kHalves]) const {
    Quad codes = {};
    NORMFUSE_UNROLL
    for (int v = 0; v < kRun; ++v) {
      const float inverse = inverses[v * kHalves / kRun];
      y[v] *= inverse;
      codes.word[v] = to_e2m1(y[v]) & -uint32_t(inverse > 0);  // FP4 has no NaN
    }
    if constexpr (kRun == 4) {
      gpu::store_if(values_.holds(byte), values_.at(byte), codes);
    } else if constexpr (kRun == 2) {
      values_.store(byte, {{codes}});
    } else if constexpr (R::kFit != Fit::kAny) {
      if (values_.holds(byte)) *reinterpret_cast<uint32_t*>(values_.at(byte)) = codes.word[0];
    } else {
      NORMFUSE_UNROLL
      for (int i = 0; i < 4 && values_.holds(byte); ++i)
        *values_.at(byte + i) = char(codes.word[0] >> 8 * i);
    }
  }

  const Job& job_;
  Row<R::kFit> values_;
  ScaleLayout<R> layout_;
  uint8_t* own_scale_ = nullptr;
  float scale_ = 1.0f, inverse_ = 1.0f;
};

}  // namespace normfuse
