// Eight neighbouring columns: their dtypes, and how they move between memory and registers.
#pragma once

#include "platform/device.h"
#include "spec/jobs.h"

namespace normfuse {

// As stored. A 16-bit dtype fills the first quad only.
struct Packed {
  Quad quad[2];
  NORMFUSE_DEVICE uint32_t& word(int i) { return quad[i / 4].word[i % 4]; }
  NORMFUSE_DEVICE uint32_t word(int i) const { return quad[i / 4].word[i % 4]; }
};

struct Floats {
  float at[kVector];

  NORMFUSE_DEVICE void operator+=(const Floats& other) {
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) at[i] += other.at[i];
  }

  NORMFUSE_DEVICE void operator*=(const Floats& other) {
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) at[i] *= other.at[i];
  }

  NORMFUSE_DEVICE void operator*=(float factor) {
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; ++i) at[i] *= factor;
  }
};

// A dtype's two constants are words, whose upper element has those bits.
struct Bf16 {
  static constexpr int kBytes = 2;
  static constexpr uint32_t kSignallingNan = 0xFF810000, kQuietBit = 0x00400000;
  NORMFUSE_DEVICE static uint32_t pack(const Floats& f, int word) {
    return gpu::pack_bf16(f.at[2 * word], f.at[2 * word + 1]);
  }
  NORMFUSE_DEVICE static float unpack(const Packed& p, int i) {
    return gpu::as_float(i % 2 ? p.word(i / 2) & 0xFFFF0000u : p.word(i / 2) << 16);
  }
};

struct Fp16 {
  static constexpr int kBytes = 2;
  static constexpr uint32_t kSignallingNan = 0xFC010000, kQuietBit = 0x02000000;
  NORMFUSE_DEVICE static uint32_t pack(const Floats& f, int word) {
    return gpu::pack_fp16(f.at[2 * word], f.at[2 * word + 1]);
  }
  NORMFUSE_DEVICE static float unpack(const Packed& p, int i) {
    return gpu::unpack_fp16(uint16_t(p.word(i / 2) >> (i % 2 * 16)));
  }
};

struct Fp32 {
  static constexpr int kBytes = 4;
  static constexpr uint32_t kSignallingNan = 0xFF810000, kQuietBit = 0x00400000;
  NORMFUSE_DEVICE static uint32_t pack(const Floats& f, int word) {
    return gpu::as_bits(f.at[word]);
  }
  NORMFUSE_DEVICE static float unpack(const Packed& p, int i) { return gpu::as_float(p.word(i)); }
};

NORMFUSE_DEVICE Packed filled(uint32_t word) {
  return {{{{word, word, word, word}}, {{word, word, word, word}}}};
}

constexpr uint32_t kNanInEveryDtype = 0x7FFF7FFF;
NORMFUSE_DEVICE float not_a_number() { return gpu::as_float(kNanInEveryDtype); }

// Adding -0 changes nothing, not even the sign of a zero.
NORMFUSE_DEVICE Packed negative_zeros(int bytes) {
  return filled(bytes == 4 ? 0x80000000 : 0x80008000);
}

// In the functions below, `fp32` overrides T at run time: weights and residuals may be either.
template <class T>
NORMFUSE_DEVICE Packed pack(const Floats& f, bool fp32 = false) {
  Packed p;
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; ++i) {
    p.word(i) = fp32 || i >= 2 * T::kBytes ? Fp32::pack(f, i) : T::pack(f, i);
  }
  return p;
}

template <class T>
NORMFUSE_DEVICE Floats unpack(const Packed& p, bool fp32 = false) {
  Floats f;
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; ++i) f.at[i] = fp32 ? Fp32::unpack(p, i) : T::unpack(p, i);
  return f;
}

template <class T>
NORMFUSE_DEVICE Packed add_rounded(const Packed& a, const Packed& b) {
  Floats total = unpack<T>(a);
  total += unpack<T>(b);
  return pack<T>(total);
}

// One element, of a dtype that is known only at run time. It is converted where it is used, since
// a conversion beside the load would hold up the loads that follow.
struct Element {
  uint32_t half, low, high;
  int bytes;

  template <class T>
  NORMFUSE_DEVICE float number() const {
    return bytes == 4 ? gpu::as_float(low) : T::unpack(filled(half), 0);
  }

  NORMFUSE_DEVICE int64_t integer() const {
    return bytes == 4 ? static_cast<int32_t>(low)
                      : static_cast<int64_t>(uint64_t{high} << 32 | low);
  }
};

// kAligned: whole vectors, each moved at once. kExact: and no thread lies past the row's end.
enum class Fit { kAny, kAligned, kExact };

// One row of one operand. Columns at or past `width` read as zero and are never written.
template <Fit kFit>
struct Row {
  static constexpr bool kAligned = kFit != Fit::kAny;

  char* start;
  int64_t stride;
  int width, bytes;
  int origin = 0;  // the column at `start`

  NORMFUSE_DEVICE Row(const View& view, int outer, int inner, int width, int bytes)
      : start(static_cast<char*>(view.data) + (outer * view.outer + inner * view.inner) * bytes),
        stride(view.column),
        width(width),
        bytes(bytes) {}

  NORMFUSE_DEVICE bool holds(int column) const { return kFit == Fit::kExact || column < width; }

  NORMFUSE_DEVICE char* at(int column) const {
    return kAligned ? start + (column - origin) * bytes : start + column * stride * bytes;
  }

  // Works out the address of that column now. Returns bits for gpu::pin.
  NORMFUSE_DEVICE uint32_t materialize(int column) {
    if (kAligned) start = at(column), origin = column;
    return materialized(start);
  }

  NORMFUSE_DEVICE void prefetch(int column) const {
    if (holds(column)) gpu::prefetch(at(column));
  }

  // The same row, from that column on.
  NORMFUSE_DEVICE Row from(int column) const {
    Row rest = *this;
    rest.start = at(column), rest.width -= column;
    return rest;
  }

  NORMFUSE_DEVICE Element element(int column) const {
    const char* address = at(column);
    Element e = {0, 0, 0, bytes};
    if (holds(column) && bytes == 2) e.half = *reinterpret_cast<const uint16_t*>(address);
    if (holds(column) && bytes >= 4) e.low = *reinterpret_cast<const uint32_t*>(address);
    if (holds(column) && bytes == 8) e.high = *reinterpret_cast<const uint32_t*>(address + 4);
    return e;
  }

  NORMFUSE_DEVICE Packed load(int column) const { return load_if(true, column); }

  NORMFUSE_DEVICE Packed load_if(bool wanted, int column) const {
    Packed p = {};
    if constexpr (kAligned) {
      if (wanted && holds(column)) p.quad[0] = gpu::load(at(column));
      if (wanted && holds(column) && bytes == 4) p.quad[1] = gpu::load(at(column) + 16);
    } else {
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        if (!wanted || column + i >= width) break;
        if (bytes == 4) p.word(i) = *reinterpret_cast<const uint32_t*>(at(column + i));
        if (bytes == 2)
          p.word(i / 2) |= uint32_t{*reinterpret_cast<const uint16_t*>(at(column + i))}
                           << (i % 2 * 16);
      }
    }
    return p;
  }

  NORMFUSE_DEVICE void store(int column, const Packed& p, bool keep = false) const {
    if constexpr (kAligned) {
      if (bytes == 1 && holds(column))
        *reinterpret_cast<uint64_t*>(at(column)) = p.word(0) | uint64_t{p.word(1)} << 32;
      NORMFUSE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (bytes < 2 * i + 2) break;
        if (keep) gpu::store_and_keep_if(holds(column), at(column) + 16 * i, p.quad[i]);
        if (!keep) gpu::store_if(holds(column), at(column) + 16 * i, p.quad[i]);
      }
    } else {
      NORMFUSE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        if (column + i >= width) break;
        if (bytes == 1)
          *reinterpret_cast<uint8_t*>(at(column + i)) = uint8_t(p.word(i / 4) >> (i % 4 * 8));
        if (bytes == 2)
          *reinterpret_cast<uint16_t*>(at(column + i)) = uint16_t(p.word(i / 2) >> (i % 2 * 16));
        if (bytes == 4) *reinterpret_cast<uint32_t*>(at(column + i)) = p.word(i);
      }
    }
  }
};

}  // namespace normfuse
