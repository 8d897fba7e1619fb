// The channel for few rows. A sender writes into each receiver's inbox, and a receiver polls its
// own memory: one trip over the link. An empty place is zero, so the data is its own signal, and
// whoever reads a place empties it again. docs/protocol.md has the format.
#pragma once

#include "collective/handshake.h"
#include "epilogue/vector.h"

namespace normfuse {

template <class T>
class PushChannel {
  static constexpr int kPairs = T::kBytes / 2;  // to a vector

  // A packet is 64 bits of data, XORed with this. So the data that would pass for an empty place
  // ends in a signalling NaN. It travels as the quiet one, which any sum would have made of it.
  static constexpr uint64_t kMark = uint64_t{T::kSignallingNan} << 32;
  static constexpr uint64_t kQuieted = uint64_t{T::kQuietBit} << 32;

 public:
  static constexpr bool kPolls = true;
  static constexpr int kMessageWords = 4 * kPairs;
  struct Message {
    Pair pair[kPairs];
  };

  // In vectors: the first sender's place in an inbox, and the distance to the next sender's.
  struct Place {
    uint32_t first, stride;
  };

  NORMFUSE_DEVICE PushChannel(Handshake& handshake, const InboxLayout& layout)
      : handshake_(handshake), layout_(layout), rank_(handshake.group.rank) {}

  // Where every rank sends its own. `index` counts the receiver's vectors.
  NORMFUSE_DEVICE Place term(int64_t /*vector*/, uint32_t index) const {
    return {index, layout_.sender_stride};
  }

  // Where only one does. `vector` counts the whole tensor's.
  NORMFUSE_DEVICE Place result(int64_t vector) const {
    return {layout_.results + uint32_t(vector), 0};
  }

  NORMFUSE_DEVICE static Message wrap(const Packed& data) {
    return map(data, [](uint64_t packet) { return packet ? packet : kQuieted; });
  }

  NORMFUSE_DEVICE static Packed contents(const Message& message) {
    Packed data = {};
    NORMFUSE_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      data.word(2 * i) = uint32_t(packet(message, i));
      data.word(2 * i + 1) = uint32_t((packet(message, i) ^ kMark) >> 32);
    }
    return data;
  }

  NORMFUSE_DEVICE static bool arrived(const Message& message) { return !holds(message, 0); }

  // Then await() has nothing to wait for, and no sender to blame.
  NORMFUSE_DEVICE bool is_whole(const Message& message) const {
    return arrived(message) && !has_escape(message);
  }

  NORMFUSE_DEVICE Pair* at(int receiver, int sender, Place place) const {
    return handshake_.inbox(receiver, (place.first + sender * place.stride) * kPairs);
  }

  NORMFUSE_DEVICE static Message load(const Pair* at) {
    Message message;
    NORMFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) message.pair[i] = gpu::load_relaxed_system(at + i);
    return message;
  }

  NORMFUSE_DEVICE static void store(Pair* at, const Message& message) {
    NORMFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) gpu::store_relaxed_system(at + i, message.pair[i]);
  }

  NORMFUSE_DEVICE void send(int rank, Place place, const Message& message) const {
    store(at(rank, rank_, place), message);
  }

  // For the ranks in [first, end).
  NORMFUSE_DEVICE void put(int first, int end, Place place, const Packed& data) const {
    const Message message = wrap(data);
    NORMFUSE_ROLLED
    for (int rank = first; rank < end; ++rank) send(rank, place, message);
    if (has_escape(message)) put_escapes((1u << end) - (1u << first), place, data);
  }

  // A copy must keep every bit, so there a quieted packet is followed by one that says what it was.
  NORMFUSE_DEVICE bool has_escape(const Message& message) const {
    return layout_.escapes && holds(message, kQuieted);
  }

  NORMFUSE_DEVICE void put_escapes(uint32_t ranks, Place place, const Packed& data) const {
    const Message escape = map(data, [](uint64_t packet) { return packet | 1; });
    NORMFUSE_ROLLED
    for (int rank = 0; ranks >> rank; ++rank) {
      if (ranks >> rank & 1) send(rank, escape_of(place), escape);
    }
  }

  NORMFUSE_DEVICE Message fetch(int sender, Place place) const {
    return load(at(rank_, sender, place));
  }

  // The contents of one sender's message, given a first poll of it, with every bit as it was sent.
  NORMFUSE_DEVICE Packed await(int sender, Place place, Message message) {
    await_arrival(sender, place, message);
    if (has_escape(message) && !handshake_.failed) {
      Message escape = {};
      await_arrival(sender, escape_of(place), escape);
      auto restore = [](uint64_t& packet, uint64_t was) {
        packet = packet == kQuieted ? was ^ 1 : packet;
      };
      NORMFUSE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        restore(message.pair[i].first, escape.pair[i].first);
        restore(message.pair[i].second, escape.pair[i].second);
      }
      has_read_escapes_ = true;
    }
    return contents(message);
  }

  // The thread that read a place calls this, once it will not read it again.
  NORMFUSE_DEVICE void empty(int sender, Place place) const {
    store(at(rank_, sender, place), {});
    if (has_read_escapes_) store(at(rank_, sender, escape_of(place)), {});
  }

 private:
  NORMFUSE_DEVICE static uint64_t packet(const Message& message, int i) {
    return i % 2 ? message.pair[i / 2].second : message.pair[i / 2].first;
  }

  NORMFUSE_DEVICE static bool holds(const Message& message, uint64_t wanted) {
    bool any = false;
    NORMFUSE_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) any |= packet(message, i) == wanted;
    return any;
  }

  template <class Function>
  NORMFUSE_DEVICE static Message map(const Packed& data, Function function) {
    auto packet = [&](int i) {
      return function((data.word(2 * i) | uint64_t{data.word(2 * i + 1)} << 32) ^ kMark);
    };
    Message message;
    NORMFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) message.pair[i] = {packet(2 * i), packet(2 * i + 1)};
    return message;
  }

  NORMFUSE_DEVICE Place escape_of(Place place) const {
    return {place.first + layout_.escapes, place.stride};
  }

  NORMFUSE_DEVICE void await_arrival(int sender, Place place, Message& message) const {
    SpinTimer timer;
    while (!arrived(message) && !handshake_.failed && handshake_.keep_waiting(timer, 1u << sender))
      message = fetch(sender, place);
  }

  Handshake& handshake_;
  const InboxLayout& layout_;
  int rank_;
  bool has_read_escapes_ = false;
};

}  // namespace normfuse
