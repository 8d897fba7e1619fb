// The epilogue: the stages that python/normfuse/spec/stages.py lists, applied to one row.
// It is the twin of python/normfuse/kernels/epilogue.py, and gives the same bits. Compile it with
// no implicit fused multiply-add.
#pragma once

#include "epilogue/gate.h"
#include "epilogue/quantize.h"
#include "epilogue/recipe.h"
#include "epilogue/rotate.h"
#include "source/source.h"

namespace normfuse {

template <class R>
class Epilogue {
  using T = typename R::T;
  using Tensor = Row<R::kFit>;
  static constexpr int kVectors = R::kVectors;
  // Not so in OLMo's form of the sandwich, which ends at the sum.
  static constexpr bool kNormalizes = R::may_have(kHasOut | kHasQuantized | kHasRstd);
  enum Pass { kSumPostSquares, kSumSquares, kFindAmax, kWrite };

 public:
  // Only works out addresses, so it can overlap the kernel before. `keeps_rows` has the L2 hold on
  // to what it writes, as a model's next call reads the same buffers.
  NORMFUSE_DEVICE Epilogue(const Job& job, typename R::Cluster& cluster, int outer, int inner,
                           bool keeps_rows = false)
      : job_(job),
        cluster_(cluster),
        outer_(outer),
        inner_(inner),
        keeps_rows_(keeps_rows),
        residual_(row(job.residual, has(kResidualFp32) ? 4 : T::kBytes)),
        residual_out_(row(job.residual_out, residual_.bytes)),
        weight_(stage_group(job.weight, has(kWeightFp32) ? 4 : T::kBytes)),
        out_(row(job.out, T::kBytes)),
        post_weight_(job.post_weight, 0, 0, job.width, has(kPostWeightFp32) ? 4 : T::kBytes),
        gate_(row(job.gate, T::kBytes)),
        rotation_(job, outer, inner, cluster.column(0, 0)),
        quantizer_(job, outer, inner, cluster.column(0, 0)) {}

  // Works out addresses now, while the kernel before still runs: the rows', or with `whole` all
  // that this thread will use. Returns bits for gpu::pin.
  NORMFUSE_DEVICE uint32_t materialize(bool whole = true) {
    const int column = whole ? cluster_.column(0, 0) : 0;
    uint32_t bits = job_.width;
    if (whole) {
      gpu::materialize(inverse_width_);
      bits &= cluster_.materialize() & gpu::as_bits(inverse_width_);
    }
    if (R::may_have(kHasResidual)) bits &= residual_.materialize(column);
    if (R::may_have(kHasResidualOut)) bits &= residual_out_.materialize(column);
    if (R::always_has(kHasPostWeight)) bits &= post_weight_.materialize(column);
    if (R::always_has(kHasGate)) bits &= gate_.materialize(column);
    if (R::always_has(kHasQuantized)) bits &= quantizer_.materialize(column);
    if (R::may_have(kHasWeight)) bits &= weight_.materialize(column);
    if (R::may_have(kHasOut)) bits &= out_.materialize(column);
    if (has(kHasCosSin)) rotation_.materialize();
    return bits;
  }

  // Safe while producers still run: the L2 is where their writes will land.
  NORMFUSE_DEVICE void prefetch(const Source<R>& source) const {
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      source.prefetch(cluster_.column(0, v));
      if (has(kHasResidual)) residual_.prefetch(cluster_.column(0, v));
      if (has(kHasGate)) gate_.prefetch(cluster_.column(0, v));
    }
  }

  // After run(): the L2 holds on to the little that the next layer or step will read again.
  NORMFUSE_DEVICE void keep_constants() const {
    if (inner_) return;
    if (has(kHasCosSin)) rotation_.keep_angles();
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors && !outer_; ++v) {
      if (has(kHasWeight)) weight_.prefetch(cluster_.column(0, v));
      if (has(kHasPostWeight)) post_weight_.prefetch(cluster_.column(0, v));
    }
  }

  // fill(chunk, x) gives x this thread's vectors; a row wider than the cluster calls it once
  // in each pass. sink(column, y) sees each result. Dependents are released if `last`.
  template <class Fill, class Sink>
  NORMFUSE_DEVICE void run(Fill fill, Sink sink, bool last) {
    if constexpr (R::kLoops) {
      const int chunks = (job_.width + cluster_.columns() - 1) / cluster_.columns();
      const Pass first = chunks > 1 && has(kHasPostWeight) ? kSumPostSquares : kSumSquares;
      NORMFUSE_ROLLED  // one copy of `fill` serves every pass
      for (int pass = first; pass <= kWrite; ++pass) run_pass(pass, chunks, fill, sink, last);
    } else {
      NORMFUSE_UNROLL
      for (int pass = kSumSquares; pass <= kWrite; ++pass) run_pass(pass, 1, fill, sink, last);
    }
    finish_row();
  }

  // After run(): the token's next head, which shares its weights and angles.
  NORMFUSE_DEVICE void run_next_head(const Packed (&x)[kVectors]) {
    out_ = {job_.out, outer_, ++inner_, 0, T::kBytes};
    out_.width = inner_ < job_.heads ? job_.width : 0;
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (has(kPassThrough)) weights_[v] = x[v];
      u_[v] = stage_add(unpack<T>(x[v]), negative_zeros(T::kBytes), {}, 0, false);
    }
    if (!has(kPassThrough)) find_rstd(u_, 0, 1, job_.eps, rstd_value_, false, [] {});
    auto sink = [](int, const Packed&) {};
    write(0, sink);
  }

 protected:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }

  NORMFUSE_DEVICE Tensor row(const View& view, int bytes) const {
    return {view, outer_, inner_, job_.width, bytes};
  }

  // Each group is a row to the kernel, and may have its own part of the weight.
  NORMFUSE_DEVICE Tensor stage_group(const View& weight, int bytes) const {
    return has(kHasGroupSize) ? row(weight, bytes) : Tensor(weight, 0, 0, job_.width, bytes);
  }

  // Last, so that they hold up no row. An address that is worked out outside its test moves ahead
  // of the row's stores, which then wait for another cache line of parameters.
  NORMFUSE_DEVICE void finish_row() const {
    const bool leads = cluster_.leads() && job_.width;
    if (has(kHasRstd) && leads) {
      const Row<Fit::kAny> rstd(job_.rstd, outer_, inner_, job_.width, 4);
      *reinterpret_cast<float*>(rstd.at(0)) = rstd_value_;
    }
    if (has(kScalePerRow) && leads) quantizer_.store_row_scale();
  }

  // While loads are in flight.
  NORMFUSE_DEVICE void write_padding() const {
    if constexpr (R::may_have(kHasQuantized))
      quantizer_.write_padding(cluster_.thread(), cluster_.threads());
  }

  template <class Fill, class Sink>
  NORMFUSE_DEVICE void run_pass(int pass, int chunks, Fill& fill, Sink& sink, bool last) {
    if (pass == kFindAmax && !has(kScalePerRow)) return;
    if (pass == kSumSquares && has(kPassThrough) && chunks > 1) return;
    uint32_t amax = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      // A looping cluster writes only in its last pass, so a call in place rereads its true inputs.
      if (chunks > 1 || pass == kSumSquares) load(pass, chunk, chunks, fill, last && chunks == 1);
      if (!kNormalizes) return;
      if (pass == kSumSquares) sum_squares(chunk, chunks, last && chunks == 1);
      Floats y[kVectors];
      if (pass == kFindAmax) find_results(chunk, y), amax = Larger{}(amax, amax_bits(y));
      if (pass == kWrite) write(chunk, sink);
    }
    if (pass == kFindAmax) find_row_scale(amax);
  }

  template <class Fill>
  NORMFUSE_DEVICE void load(int pass, int chunk, int chunks, Fill& fill, bool may_release) {
    Packed x[kVectors], residual[kVectors], post_weights[kVectors];
    if (has(kHasCosSin)) rotation_.load_positions();
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = cluster_.column(chunk, v);
      gates_[v] = gate_.load_if(has(kHasGate), column);
      residual[v] = has(kHasResidual) ? residual_.load(column) : negative_zeros(residual_.bytes);
      if (!R::kDefersWeight) weights_[v] = weight_.load_if(has(kHasWeight), column);
      if (!R::kLoops) post_weights[v] = post_weight_.load_if(has(kHasPostWeight), column);
    }
    const Element scale = load_scale();
    quantizer_.load_scale();
    fill(chunk, x);
    if (may_release && has(kReleaseAtStart)) gpu::release_dependents();
    if (has(kHasCosSin)) rotation_.load_angles();
    if (chunks == 1 || (pass == kWrite && chunk == 0)) write_padding();

    if (has(kHasPostWeight) && (chunks == 1 || pass == kSumPostSquares)) {
      Floats terms[kVectors];
      NORMFUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) terms[v] = unpack<T>(x[v]);
      find_rstd(terms, chunk, chunks, job_.post_eps, post_rstd_, may_release && !kNormalizes,
                [] {});
    }
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = cluster_.column(chunk, v);
      if (has(kPassThrough)) {
        weights_[v] = x[v];  // kept as bits, since a float would not keep a NaN's payload
        continue;
      }
      if (has(kHasPostWeight))
        x[v] = stage_post_norm(x[v], R::kLoops ? post_weight_.load(column) : post_weights[v]);
      u_[v] = stage_add(unpack<T>(x[v]), residual[v], scale, column, chunks == 1 || pass == kWrite);
      if (has(kHasGateFirst)) u_[v] *= activated(v);
      // No sum is that NaN. The test only keeps the compiler from moving the load ahead.
      if (R::kDefersWeight)
        weights_[v] = weight_.load_if(has(kHasWeight) && gpu::as_bits(u_[0].at[0]) != ~0u, column);
    }
  }

  NORMFUSE_DEVICE Floats activated(int v) const {
    return activation(unpack<T>(gates_[v]), has(kHasSigmoid));
  }

  NORMFUSE_DEVICE Packed stage_post_norm(const Packed& x, const Packed& weight) const {
    const Floats factor = offset_by(unpack<T>(weight, has(kPostWeightFp32)), job_.post_offset);
    return stage_round(stage_weight(stage_norm(unpack<T>(x), post_rstd_), factor));
  }

  NORMFUSE_DEVICE Floats stage_add(const Floats& x, const Packed& residual, const Element& scale,
                                   int column, bool store_sum) const {
    const Floats addend = unpack<T>(residual, has(kResidualFp32));
    Floats u;
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) u.at[i] = gpu::fma(x.at[i], job_.multiplier, addend.at[i]);
    u = stage_scale(u, scale);
    const Packed rounded = pack<T>(u, has(kResidualFp32));
    if (store_sum && has(kHasResidualOut)) residual_out_.store(column, rounded, keeps_rows_);
    if (has(kRoundSum)) u = unpack<T>(rounded, has(kResidualFp32));
    return u;
  }

  NORMFUSE_DEVICE Element load_scale() const {
    const int bytes = has(kResidualScaleFp32) ? 4 : T::kBytes;
    return Row<Fit::kAny>(job_.residual_scale, 0, 0, has(kHasResidualScale), bytes).element(0);
  }

  NORMFUSE_DEVICE Floats stage_scale(Floats u, const Element& scale) const {
    if (!has(kHasResidualScale | kHasResidualMultiplier)) return u;
    u = unpack<T>(pack<T>(u, has(kResidualFp32)), has(kResidualFp32));
    u *= (has(kHasResidualScale) ? scale.number<T>() : 1.0f) * job_.residual_multiplier;
    return u;
  }

  // No sum of squares is -0. The test only keeps the compiler from moving the release ahead.
  NORMFUSE_DEVICE static void release_once_known(bool wanted, uint32_t sum) {
    if (wanted && sum != 0x80000000) gpu::release_dependents();
  }

  // Sets `rstd` once it has had the row's last chunk. `meanwhile` fills the wait for the cluster.
  template <class Meanwhile>
  NORMFUSE_DEVICE void find_rstd(const Floats (&terms)[kVectors], int chunk, int chunks, float eps,
                                 float& rstd, bool release, Meanwhile meanwhile) {
    uint32_t sums[kVectors];
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      uint32_t squares[kVector];
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) squares[i] = gpu::as_bits(terms[v].at[i] * terms[v].at[i]);
      sums[v] = tree<kVector>(squares, Add{});
    }
    release_once_known(release && has(kReleaseOnceLoaded), sums[0]);
    cluster_.contribute(sums, Add{});
    if (has(kHasGate) && !has(kHasGateFirst)) prepare_activations();  // between the shuffles
    release_once_known(release && has(kReleaseOnceShuffled), sums[0]);
    meanwhile();
    uint32_t sum = cluster_.collect(Add{});
    release_once_known(release, sum);
    if constexpr (R::kLoops) {
      if (chunks > 1) cluster_.keep_chunk_sum(chunk, sum);
      if (chunk + 1 < chunks) return;
      if (chunks > 1) sum = cluster_.sum_of_chunks();
    }
    rstd = gpu::rsqrt(gpu::fma(gpu::as_float(sum), inverse_width_, eps));
  }

  NORMFUSE_DEVICE void sum_squares(int chunk, int chunks, bool release) {
    if (has(kPassThrough)) {
      if (release) gpu::release_dependents();
      return quantizer_.invert_static_scale();
    }
    find_rstd(u_, chunk, chunks, job_.eps, rstd_value_, release,
              [&] { prepare_factors(), quantizer_.invert_static_scale(); });
  }

  NORMFUSE_DEVICE static Floats offset_by(Floats weight, float offset) {
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) weight.at[i] += offset;
    return weight;
  }

  NORMFUSE_DEVICE Floats weight_factor(int v) const {
    return offset_by(unpack<T>(weights_[v], has(kWeightFp32)), job_.weight_offset);
  }

  NORMFUSE_DEVICE void prepare_activations() {
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      activations_[v] = activated(v);
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) gpu::materialize(activations_[v].at[i]);
    }
  }

  // A looping kernel has no registers to spare for these.
  NORMFUSE_DEVICE void prepare_factors() {
    NORMFUSE_UNROLL
    for (int v = 0; v < (R::kLoops ? 0 : kVectors); ++v) {
      factors_[v] = weight_factor(v);
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) gpu::materialize(factors_[v].at[i]);
    }
  }

  NORMFUSE_DEVICE static Floats stage_norm(Floats u, float rstd) {
    u *= rstd;
    return u;
  }

  NORMFUSE_DEVICE Floats stage_weight(Floats n, const Floats& factor) const {
    if (has(kRoundBeforeWeight)) n = unpack<T>(pack<T>(n));
    n *= factor;
    return n;
  }

  NORMFUSE_DEVICE Floats stage_gate(Floats y, int v) const {
    if (!has(kHasGate) || has(kHasGateFirst)) return y;
    if (has(kRoundBeforeWeight)) y = unpack<T>(pack<T>(y));
    y *= activations_[v];
    return y;
  }

  NORMFUSE_DEVICE static Packed stage_round(const Floats& y) { return pack<T>(y); }

  // The stages from the norm to the rounding, for the vector at `column`.
  NORMFUSE_DEVICE Packed result(int v, [[maybe_unused]] int column) const {
    if (has(kPassThrough)) return weights_[v];
    const Floats factor = R::kLoops ? weight_factor(v) : factors_[v];
    const Floats y = stage_weight(stage_norm(u_[v], rstd_value_), factor);
    return stage_round(stage_gate(y, v));
  }

  NORMFUSE_DEVICE void find_results(int chunk, Floats (&y)[kVectors]) const {
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) y[v] = unpack<T>(result(v, cluster_.column(chunk, v)));
  }

  NORMFUSE_DEVICE void find_row_scale(uint32_t amax) {
    static_assert(kScalePerRow & kReducingFlags, "a second reduction needs a second barrier open");
    uint32_t terms[kVectors] = {amax};
    cluster_.contribute(terms, Larger{});
    quantizer_.set_row_amax(cluster_.collect(Larger{}));
  }

  template <class Sink>
  NORMFUSE_DEVICE void write(int chunk, Sink& sink) const {
    Packed rotated[kVectors];
    if (has(kHasCosSin)) {
      NORMFUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) rotated[v] = result(v, cluster_.column(chunk, v));
      rotation_.stage_rotate(rotated);
    }
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = cluster_.column(chunk, v);
      const Packed y = has(kHasCosSin) ? rotated[v] : result(v, column);
      if (has(kHasOut)) out_.store(column, y, keeps_rows_);
      sink(column, y);
      Floats run[1] = {unpack<T>(y)};
      if (has(kHasQuantized)) quantizer_.stage_quantize(column, run);
    }
  }

  const Job& job_;
  typename R::Cluster& cluster_;
  int outer_, inner_;
  bool keeps_rows_;
  Tensor residual_, residual_out_, weight_, out_, post_weight_, gate_;
  Rotation<R> rotation_;
  Quantizer<R> quantizer_;
  Floats u_[kVectors] = {}, factors_[kVectors] = {}, activations_[kVectors] = {};
  Packed weights_[kVectors] = {}, gates_[kVectors] = {};
  float inverse_width_ = job_.inverse_width;
  float post_rstd_ = 1.0f, rstd_value_ = 1.0f;
};

}  // namespace normfuse
