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

 public:
  // `column` is the thread's first. Only works out addresses.
  NORMFUSE_DEVICE Rotation(const Job& job, int outer, int inner, int column)
      : job_(job),
        positions_(job.positions, outer, inner, kPositionAxes, has(kPositionsInt64) ? 8 : 4),
        column_(column),
        is_live_(column < job.width && column < 2 * job.pairs) {}

  // The table's load has to wait for this one, so it is the first that a kernel starts.
  NORMFUSE_DEVICE void load_positions() {
    NORMFUSE_UNROLL
    for (int axis = 0; axis < kPositionAxes; ++axis) {
      const bool wanted = is_live_ && (axis == 0 || has(kHasAxes));
      position_[axis] = wanted ? positions_.integer(axis) : -1;
    }
  }

  NORMFUSE_DEVICE void load_angles() {
    if (has(kHasInterleaved | kHasAxes)) return gather_angles();
    const auto table = table_row<Fit::kAligned>(position_[0]);
    const int pair = is_second_half() ? column_ - job_.pairs : column_;
    Packed cos = table.load(pair);
    const Packed sin = table.load(pair + job_.pairs);
    if (!table.width) cos = filled(kNanInEveryDtype);
    cos_ = unpack<T>(cos, table.bytes == 4);
    sin_ = unpack<T>(sin, table.bytes == 4);
  }

  // Every lane of the warp must call it.
  NORMFUSE_DEVICE void stage_rotate(Packed (&n)[R::kVectors]) const {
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
      const Packed turned = turn(own, partner, [&](int i) { return interleaved ? i % 2 : second; });
      if (is_live_) n[0] = turned;
    }
  }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE bool is_second_half() const { return !kHoldsPairs && column_ >= job_.pairs; }

  // A row of no columns, if the position is outside the table.
  template <Fit kFit>
  NORMFUSE_DEVICE Row<kFit> table_row(int64_t position) const {
    const bool exists = static_cast<uint64_t>(position) < static_cast<uint64_t>(job_.table_rows);
    return {job_.cos_sin, 0, static_cast<int>(position), exists ? 2 * job_.pairs : 0,
            has(kCosSinFp32) ? 4 : T::kBytes};
  }

  // One at a time, since neighbours may share an angle or differ in position.
  NORMFUSE_DEVICE void gather_angles() {
    const Row<Fit::kAny> axes(job_.axes, 0, 0, job_.pairs, has(kAxesInt64) ? 8 : 4);
    int pair[kVector];
    int64_t axis[kVector];
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const int column = column_ + i;
      pair[i] = has(kHasInterleaved) ? column / 2 : is_second_half() ? column - job_.pairs : column;
      axis[i] = has(kHasAxes) && is_live_ ? axes.integer(pair[i]) : 0;
    }
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      int64_t position = -1;
      NORMFUSE_UNROLL
      for (int a = 0; a < kPositionAxes; ++a) position = axis[i] == a ? position_[a] : position;
      const auto table = table_row<Fit::kAny>(position);
      cos_.at[i] = table.width ? table.template number<T>(pair[i]) : not_a_number();
      sin_.at[i] = table.width ? table.template number<T>(pair[i] + job_.pairs) : 0.0f;
    }
  }

  NORMFUSE_DEVICE Packed other_half(Packed n) const {
    const int other = !is_live_ ? column_ : column_ + (is_second_half() ? -job_.pairs : job_.pairs);
    NORMFUSE_UNROLL
    for (int i = 0; i < 2 * T::kBytes; ++i)
      n.word(i) = gpu::shuffle_xor(n.word(i), (column_ ^ other) / kVector);
    return n;
  }

  template <class IsSecond>
  NORMFUSE_DEVICE Packed turn(Floats own, const Floats& partner, IsSecond is_second) const {
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const float sin = is_second(i) ? sin_.at[i] : -sin_.at[i];
      own.at[i] = own.at[i] * cos_.at[i] + partner.at[i] * sin;
    }
    return pack<T>(own);
  }

  const Job& job_;
  const Row<Fit::kAny> positions_;
  const int column_;
  const bool is_live_;
  int64_t position_[kPositionAxes];
  Floats cos_, sin_;
};

}  // namespace normfuse
