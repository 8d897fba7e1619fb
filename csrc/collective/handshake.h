// Signalling: one block's view of one collective call. It knows the call's number, meets the
// peers, and turns a wait that lasts too long into a report. docs/protocol.md has the argument.
#pragma once

#include "collective/plan.h"
#include "platform/device.h"

namespace normfuse {

// A header is the signature's two halves, each beside the epoch of the call that wrote it. Each of
// those words arrives whole, so it needs no fence.
NORMFUSE_DEVICE bool has_epoch(const Pair& header, uint32_t epoch) {
  return uint32_t(header.first >> 32) == epoch && uint32_t(header.second >> 32) == epoch;
}

struct SpinTimer {
  uint32_t polls = 0;
  uint64_t deadline = 0;
};

class Handshake {
 public:
  // Runs before wait_for_producers: the call before took all its tickets before it released us.
  NORMFUSE_DEVICE Handshake(const Group& group, int block) : group(group), block_(block) {
    if (gpu::thread() == 0) number = gpu::add_relaxed_device(&own().tickets, share());
  }

  // Split from the constructor so that the ticket's trip to memory can overlap other work. It must
  // come before the block releases dependents.
  NORMFUSE_DEVICE void learn_number() {
    struct Ticket {
      uint64_t value;
    };
    Ticket& ticket = gpu::shared<Ticket>();
    if (gpu::thread() == 0) ticket.value = number;
    gpu::sync_block();
    number = ticket.value >> kTicketBits;
  }

  // Bits for gpu::pin, from each cache line of the parameters that a call among kRanks reads.
  template <int kRanks>
  NORMFUSE_DEVICE uint32_t touch_fields() const {
    return uint32_t(group.signature) & bits_of(group.workspace[0]) &
           bits_of(group.workspace[kRanks - 1]);
  }

  NORMFUSE_DEVICE uint32_t epoch() const { return uint32_t(number) | 0x80000000u; }

  NORMFUSE_DEVICE Pair* inbox(int rank, uint32_t pair) const {
    const uint32_t offset = sizeof(Control) + slot() * group.inbox_bytes + pair * sizeof(Pair);
    return reinterpret_cast<Pair*>(group.workspace[rank] + offset);
  }

  NORMFUSE_DEVICE char* staging(int rank) const {
    return group.workspace[rank] + sizeof(Control) + kInboxSlots * group.inbox_bytes +
           slot() * group.staging_bytes;
  }

  // Where a thread sends this rank's header, if it does, and where it hears its lane's peer.
  struct Headers {
    Pair *outgoing, *incoming;
    bool sends, hears;
  };

  NORMFUSE_DEVICE Headers headers() const {
    const int peer = lanes_peer();
    return {header(peer, group.rank), header(group.rank, peer),
            block_ == 0 && gpu::thread() < group.ranks, peer != group.rank};
  }

  // Split from check() so that the caller's own loads can overlap this one.
  NORMFUSE_DEVICE Pair read_state() const {
    return gpu::load_relaxed_system(reinterpret_cast<const Pair*>(&own().finished));
  }

  // A failed rank sends nothing more. It no longer waits, so it could overrun a slow reader.
  NORMFUSE_DEVICE void check(const Pair& state) {
    failed = (state.second | (state.first >> kTicketBits ^ number)) != 0;
  }

  // After check(). Peers need the header even if this very call has failed, to learn why.
  NORMFUSE_DEVICE void announce(const Pair& state, const Headers& headers) {
    if (headers.sends & (!failed | (uint32_t(state.second) == epoch())))
      gpu::store_relaxed_system(headers.outgoing, own_header());
    if (failed & !state.second) fail(1u << group.rank, kCallsOverlap);
  }

  NORMFUSE_DEVICE Pair read_header(int peer) const {
    return gpu::load_relaxed_system(header(group.rank, peer));
  }

  // Waits until the peer has begun this call, unless `heard` shows it, and compares signatures.
  NORMFUSE_DEVICE void hear_from(int peer, Pair heard, SpinTimer& timer) {
    while (!failed && !has_epoch(heard, epoch()) && keep_waiting(timer, 1u << peer))
      heard = read_header(peer);
    const uint64_t signature = uint32_t(heard.first) | heard.second << 32;
    if (!failed && signature != group.signature) fail(1u << peer, kRankDisagrees);
  }

  // Every block hears from every rank in every call, which keeps any rank from getting two ahead.
  NORMFUSE_DEVICE void hear_from_all() {
    SpinTimer timer;
    if (gpu::thread() < group.ranks) hear_from(gpu::thread(), read_header(gpu::thread()), timer);
    failed = gpu::sync_block_any(failed);
  }

  // The same for one warp, while poll() loads its data. arrived() says if all is there, and
  // missing() gives the ranks whose data is not. At first it polls both at once, which saves a trip
  // to memory. Later it waits for the headers alone, which spares the memory, and blames the right
  // ranks.
  template <class Poll, class Arrived, class Missing>
  NORMFUSE_DEVICE void poll_as_warp(const Headers& headers, Poll poll, Arrived arrived,
                                    Missing missing) {
    constexpr int kEagerPolls = 64;
    const Pair wanted = own_header();
    Pair heard = wanted;
    SpinTimer timer;
    for (int eager = kEagerPolls;;) {
      if (headers.hears) heard = gpu::load_relaxed_system(headers.incoming);
      poll();
      // With no branch here, ptxas may test each load before it starts the next, a trip for each.
      if ((failed = gpu::warp_any(failed))) return;
      const bool is_ready =
          arrived() & (heard.first == wanted.first) & (heard.second == wanted.second);
      if (!gpu::warp_any(!is_ready)) return;
      if (eager && --eager) continue;
      hear_from(lanes_peer(), heard, timer);
      if (!gpu::warp_any(failed) && missing()) keep_waiting(timer, missing());
    }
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
  uint64_t number = 0;
  bool failed = false;

 private:
  NORMFUSE_DEVICE Control& control(int rank) const {
    return *reinterpret_cast<Control*>(group.workspace[rank]);
  }
  NORMFUSE_DEVICE Control& own() const { return control(group.rank); }
  NORMFUSE_DEVICE uint64_t share() const {
    return block_ == 0 ? (1 << kTicketBits) - (group.blocks - 1) : 1;
  }

  NORMFUSE_DEVICE int lanes_peer() const {
    const int lane = gpu::thread() % gpu::kLanes;
    return lane < group.ranks ? lane : group.rank;
  }

  NORMFUSE_DEVICE uint32_t slot() const { return uint32_t(number) % 2; }

  NORMFUSE_DEVICE Pair own_header() const {
    const uint64_t tag = uint64_t{epoch()} << 32;
    return {uint32_t(group.signature) | tag, group.signature >> 32 | tag};
  }

  NORMFUSE_DEVICE Pair* header(int receiver, int sender) const {
    return reinterpret_cast<Pair*>(control(receiver).headers[slot()][sender]);
  }

  NORMFUSE_DEVICE uint64_t* signal(int receiver, int phase, int sender) const {
    return &control(receiver).signals[slot()][phase][block_][sender];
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
