// The rotary embedding of one head, which a tile of a warp holds.
// python/normfuse/kernels/rotate.py is its twin.
#pragma once

#include "epilogue/recipe.h"

namespace normfuse {

template <class R>
class Rotation {
  using T = typename R::T;
  // With two vectors the whole head rotates, and a thread holds both halves of its pairs.
  static constexpr bool kHoldsPairs = R::kVectors == 2;
  static_assert(!kHoldsPairs || !R::may_have(kHasCosSin) ||
                !R::may_have(kHasInterleaved | kHasAxes));
  static constexpr int kAxes = R::may_have(kHasAxes) ? kPositionAxes : 1;

  struct Angles {
    Packed cos, sin;
  };

 public:
  // `column` is the thread's first. Only works out addresses.
  NORMFUSE_DEVICE Rotation(const Job& job, int outer, int inner, int column)
      : job_(job),
        column_(column),
        is_live_(column < job.width && (kHoldsPairs || column < 2 * job.pairs)),
        positions_(job.positions, outer, inner, is_live_ ? (has(kHasAxes) ? kAxes : 1) : 0,
                   has(kPositionsInt64) ? 8 : 4) {}

  NORMFUSE_DEVICE void materialize() { gpu::materialize(positions_.start); }

  // The table's load has to wait for this one, so it is the first that a kernel starts.
  NORMFUSE_DEVICE void load_positions() {
    NORMFUSE_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) position_[axis] = positions_.element(axis);
  }

  // They stay as they were stored, so that the norm need not wait for them.
  NORMFUSE_DEVICE void load_angles() { angles_ = has(kHasAxes) ? choose_by_axes() : angles_at(0); }

  // Otherwise each layer waits for the memory twice: for the position, and then for its angles.
  NORMFUSE_DEVICE void keep_angles() const {
    if (has(kHasAxes) || !has_angles(0)) return;
    positions_.prefetch(0);
    table_row(0).prefetch(first_pair());
    table_row(0).prefetch(first_pair() + job_.pairs);
  }

  // Every lane of the warp must call it.
  NORMFUSE_DEVICE void stage_rotate(Packed (&n)[R::kVectors]) const {
    const Floats cos = by_column(angles_.cos), sin = by_column(angles_.sin);
    auto turn = [&](Floats own, const Floats& partner, auto is_second) {
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        const float signed_sin = is_second(i) != has(kHasRotateBack) ? sin.at[i] : -sin.at[i];
        own.at[i] = own.at[i] * cos.at[i] + partner.at[i] * signed_sin;
      }
      return pack<T>(own);
    };
    if constexpr (kHoldsPairs) {
      const Floats a = unpack<T>(n[0]), b = unpack<T>(n[1]);
      n[0] = turn(a, b, [](int) { return false; });
      n[1] = turn(b, a, [](int) { return true; });
    } else {
      const bool interleaved = has(kHasInterleaved), second = is_second_half();
      const Floats own = unpack<T>(n[0]);
      Floats partner = unpack<T>(other_half(n[0]));
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) partner.at[i] = interleaved ? own.at[i ^ 1] : partner.at[i];
      const Packed turned =
          turn(own, partner, [&](int i) { return interleaved ? i % 2 == 1 : second; });
      if (is_live_) n[0] = turned;
    }
  }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE bool is_second_half() const { return !kHoldsPairs && column_ >= job_.pairs; }

  // Of the vector of angles that this thread loads. Interleaved pairs use half of it.
  NORMFUSE_DEVICE int first_pair() const {
    if (has(kHasInterleaved)) return column_ / 2 & -kVector;
    return is_second_half() ? column_ - job_.pairs : column_;
  }

  NORMFUSE_DEVICE bool has_angles(int axis) const {
    const uint64_t position = position_[axis].integer();
    return is_live_ && position < static_cast<uint32_t>(job_.table_rows);
  }

  NORMFUSE_DEVICE Row<Fit::kExact> table_row(int axis) const {
    const int position = static_cast<int>(position_[axis].integer());
    return {job_.cos_sin, 0, position, 0, has(kCosSinFp32) ? 4 : T::kBytes};
  }

  // The cosines are NaN if the position is outside the table.
  NORMFUSE_DEVICE Angles angles_at(int axis) const {
    const Row<Fit::kExact> table = table_row(axis);
    if (!has_angles(axis)) return {filled(kNanInEveryDtype), {}};
    return {table.load(first_pair()), table.load(first_pair() + job_.pairs)};
  }

  // In fp32. Loading every axis's angles is quicker than waiting to learn which are needed.
  NORMFUSE_DEVICE Angles choose_by_axes() const {
    const Row<Fit::kAny> axes(job_.axes, 0, 0, is_live_ ? job_.pairs : 0, has(kAxesInt64) ? 8 : 4);
    Element wanted[kVector];
    Angles each[kAxes], chosen = {filled(kNanInEveryDtype), {}};
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) wanted[i] = axes.element(first_pair() + i);
    NORMFUSE_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) each[axis] = angles_at(axis);
    NORMFUSE_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const Floats cos = unpack<T>(each[axis].cos, has(kCosSinFp32));
      const Floats sin = unpack<T>(each[axis].sin, has(kCosSinFp32));
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        const bool is_it = wanted[i].integer() == axis;
        chosen.cos.word(i) = is_it ? gpu::as_bits(cos.at[i]) : chosen.cos.word(i);
        chosen.sin.word(i) = is_it ? gpu::as_bits(sin.at[i]) : chosen.sin.word(i);
      }
    }
    return chosen;
  }

  NORMFUSE_DEVICE Floats by_column(const Packed& loaded) const {
    const Floats by_pair = unpack<T>(loaded, has(kCosSinFp32 | kHasAxes));
    Floats result;
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const float shared = by_pair.at[i / 2], later = by_pair.at[(kVector + i) / 2];
      result.at[i] = !has(kHasInterleaved) ? by_pair.at[i] : column_ & kVector ? later : shared;
    }
    return result;
  }

  NORMFUSE_DEVICE Packed other_half(Packed n) const {
    const int other = !is_live_ ? column_ : column_ + (is_second_half() ? -job_.pairs : job_.pairs);
    NORMFUSE_UNROLL
    for (int i = 0; i < 2 * T::kBytes; ++i)
      n.word(i) = gpu::shuffle_xor(n.word(i), (column_ ^ other) / kVector);
    return n;
  }

  const Job& job_;
  const int column_;
  const bool is_live_;
  Row<Fit::kAny> positions_;
  Element position_[kAxes] = {};
  Angles angles_ = {};
};

}  // namespace normfuse
