// Signalling: one block's view of one collective call. It knows the call's number, meets the
// peers, and turns a wait that lasts too long into a report. docs/protocol.md has the argument.
#pragma once

#include "collective/plan.h"
#include "platform/device.h"

namespace normfuse {

// An LL packet, as in NCCL, is four bytes of data beside the epoch of the call that wrote them. It
// arrives whole, so it needs no fence, and no value of the data can pass for a signal.
NORMFUSE_DEVICE Pair ll_packets(uint32_t first, uint32_t second, uint32_t epoch) {
  return {first | uint64_t{epoch} << 32, second | uint64_t{epoch} << 32};
}

NORMFUSE_DEVICE bool has_epoch(const Pair& packets, uint32_t epoch) {
  return uint32_t(packets.first >> 32) == epoch && uint32_t(packets.second >> 32) == epoch;
}

struct SpinTimer {
  uint32_t polls = 0;
  uint64_t deadline = 0;
};

class Handshake {
 public:
  // Runs before wait_for_producers: the call before took all its tickets before it released us.
  NORMFUSE_DEVICE Handshake(const Group& group, int block) : group(group), block_(block) {
    struct Ticket {
      uint64_t value;
    };
    Ticket& ticket = gpu::shared<Ticket>();
    if (gpu::thread() == 0) ticket.value = gpu::add_relaxed_device(&own().tickets, share());
    gpu::sync_block();
    number = ticket.value >> kTicketBits;
  }

  NORMFUSE_DEVICE uint32_t epoch() const { return uint32_t(number) | 0x80000000u; }

  NORMFUSE_DEVICE Pair* inbox(int rank) const { return inbox_slot(rank, slot()); }

  NORMFUSE_DEVICE char* staging(int rank) const {
    return reinterpret_cast<char*>(inbox_slot(rank, kInboxSlots)) +
           number % 2 * group.staging_bytes;
  }

  // Split from begin() so that the caller's own loads can overlap this one.
  NORMFUSE_DEVICE Pair read_state() const {
    return gpu::load_relaxed_system(reinterpret_cast<const Pair*>(&own().finished));
  }

  // A failed rank sends nothing more. It no longer waits, so it could overrun a slow reader.
  NORMFUSE_DEVICE void begin(const Pair& state) {
    failed = state.second != 0;
    if (!failed && state.first >> kTicketBits != number) fail(1u << group.rank, kCallsOverlap);
    // Peers need the header even if this very call has failed elsewhere, to learn why.
    const bool failed_before = failed && uint32_t(state.second) != epoch();
    if (failed_before || block_ != 0 || gpu::thread() >= group.ranks) return;
    const Pair signature =
        ll_packets(uint32_t(group.signature), uint32_t(group.signature >> 32), epoch());
    gpu::store_relaxed_system(header(gpu::thread(), group.rank), signature);
    // The wipe touches cold memory, so it goes first: a kernel ends only once its stores are done.
    const uint32_t position = uint32_t(number) % (1 << kEraBits) / 2;
    if (!failed && gpu::thread() == 0 && position < group.inbox_packets) {
      gpu::store_relaxed_system(inbox_slot(group.rank, slot() ^ 2) + position, Pair{0, 0});
    }
  }

  NORMFUSE_DEVICE Pair read_header(int peer) const {
    return gpu::load_relaxed_system(header(group.rank, peer));
  }

  // Waits until the peer has begun this call, unless `packets` shows it, and compares signatures.
  NORMFUSE_DEVICE void hear_from(int peer, Pair packets, SpinTimer& timer) {
    while (!failed && !has_epoch(packets, epoch()) && keep_waiting(timer, 1u << peer))
      packets = read_header(peer);
    const uint64_t signature = uint32_t(packets.first) | packets.second << 32;
    if (!failed && signature != group.signature) fail(1u << peer, kRankDisagrees);
  }

  // Every block hears from every rank in every call, which keeps any rank from getting two ahead.
  NORMFUSE_DEVICE void hear_from_all() {
    SpinTimer timer;
    if (gpu::thread() < group.ranks) hear_from(gpu::thread(), read_header(gpu::thread()), timer);
    failed = gpu::sync_block_any(failed);
  }

  // Publishes this block's stores to the same block on each peer, and waits for theirs.
  NORMFUSE_DEVICE void meet(int phase) {
    const int peer = gpu::thread();
    failed = gpu::sync_block_any(failed);
    if (peer < group.ranks && !failed)
      gpu::store_release_system(signal(peer, phase, group.rank), number + 1);
    if (phase == 0) hear_from_all();
    if (peer < group.ranks && !failed) {
      SpinTimer timer;
      while (gpu::load_acquire_system(signal(group.rank, phase, peer)) != number + 1 &&
             keep_waiting(timer, 1u << peer)) {
      }
    }
    failed = gpu::sync_block_any(failed);
  }

  // False once the wait must end: its time is up, or the host or another thread has given up.
  NORMFUSE_DEVICE bool keep_waiting(SpinTimer& timer, uint32_t missing_ranks) {
    if (++timer.polls % 256 != 0) return true;
    const uint64_t now = gpu::nanoseconds();
    if (timer.deadline == 0) timer.deadline = now + group.timeout_ns;
    // The host's word lies across PCIe, so only long waits read it, every few milliseconds.
    const uint32_t host = timer.polls % 8192 == 0 ? read_status() : 0;
    const bool leaves =
        host & kLeaving && now + group.timeout_ns > timer.deadline + kLeavingTimeoutNs;
    const bool expired = now > timer.deadline || leaves;
    if (expired || (host & kCauseMask) == kAborted) fail(expired ? missing_ranks : 0, kRankMissing);
    if (read_state().second != 0) {
      // Ranks that went missing together are named together, whichever wait expires first.
      if (!failed && now + group.timeout_ns / 2 > timer.deadline) fail(missing_ranks, kRankMissing);
      failed = true;
    }
    return !failed;
  }

  NORMFUSE_DEVICE void end() const {
    if (gpu::thread() == 0) gpu::add_relaxed_device(&own().finished, share());
  }

  const Group& group;
  uint64_t number;
  bool failed = false;

 private:
  NORMFUSE_DEVICE Control& control(int rank) const {
    return *reinterpret_cast<Control*>(group.workspace[rank]);
  }
  NORMFUSE_DEVICE Control& own() const { return control(group.rank); }
  NORMFUSE_DEVICE uint64_t share() const {
    return block_ == 0 ? (1 << kTicketBits) - (group.blocks - 1) : 1;
  }

  NORMFUSE_DEVICE uint32_t slot() const {
    return uint32_t(number) % 2 + (uint32_t(number) >> kEraBits) % 2 * 2;
  }

  NORMFUSE_DEVICE Pair* inbox_slot(int rank, uint32_t slot) const {
    return reinterpret_cast<Pair*>(group.workspace[rank] + sizeof(Control)) +
           slot * group.inbox_packets;
  }

  NORMFUSE_DEVICE Pair* header(int receiver, int sender) const {
    return reinterpret_cast<Pair*>(control(receiver).headers[number % 2][sender]);
  }

  NORMFUSE_DEVICE uint64_t* signal(int receiver, int phase, int sender) const {
    return &control(receiver).signals[number % 2][phase][block_][sender];
  }

  NORMFUSE_DEVICE uint32_t read_status() const {
    return gpu::load_relaxed_system(group.status + group.rank);
  }

  NORMFUSE_DEVICE void fail(uint32_t ranks, Failure cause) {
    NORMFUSE_ROLLED
    for (int rank = 0; rank < group.ranks; ++rank) {
      if (ranks >> rank & 1) gpu::store_relaxed_system(group.status + rank, cause);
    }
    gpu::store_relaxed_system(&own().broken, epoch());
    failed = true;
  }

  int block_;
};

}  // namespace normfuse
