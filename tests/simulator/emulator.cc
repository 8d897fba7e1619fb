// Runs a grid, one cluster at a time, on the calling thread.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <vector>

#include "platform/device.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 48 << 10;

struct Fiber {
  Thread thread;
  jmp_buf resume;  // swapcontext would make a system call at every switch
  const int* blocked_on = nullptr;
  int generation = 0;
  bool started = false, finished = false;
};

struct Scheduler {
  void (*kernel)(const void*);
  const void* parameters;
  Fiber* running;
  jmp_buf resume;
};

thread_local Scheduler scheduler;
thread_local std::vector<const void*> fetched;

void fiber_main() {
  scheduler.kernel(scheduler.parameters);
  scheduler.running->finished = true;
  _longjmp(scheduler.resume, 1);
}

[[gnu::noinline]] void give_turn(Fiber& fiber, char* stack) {
  scheduler.running = &fiber;
  if (_setjmp(scheduler.resume)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void run_cluster(int x, int y, int z, int threads, int cluster, char* stacks) {
  std::vector<Block> blocks(cluster);
  std::vector<Fiber> fibers(cluster * threads);
  Barrier cluster_barrier;
  for (int rank = 0; rank < cluster; ++rank) {
    Block& block = blocks[rank];
    block.x = x + rank, block.y = y, block.z = z, block.rank = rank;
    std::memset(block.shared, 0x7F, sizeof block.shared);  // a GPU's is not zeroed either
    for (int i = 0; i < threads; ++i)
      fibers[rank * threads + i].thread = {i,      threads,       cluster,
                                           &block, blocks.data(), &cluster_barrier};
  }
  for (bool unfinished = true; unfinished;) {
    unfinished = false;
    for (size_t i = 0; i < fibers.size(); ++i) {
      Fiber& fiber = fibers[i];
      const bool blocked = fiber.blocked_on && *fiber.blocked_on == fiber.generation;
      if (!fiber.finished && !blocked) give_turn(fiber, stacks + i * kStackBytes);
      unfinished |= !fiber.finished;
    }
  }
}

}  // namespace

Thread& self() { return scheduler.running->thread; }

void yield() {
  if (!_setjmp(scheduler.running->resume)) _longjmp(scheduler.resume, 1);
}

void note_fetched(const void* line) { fetched.push_back(line); }

// The lines that this thread's last launch fetched for a hint.
extern "C" size_t fetched_lines(const void* const** lines) {
  *lines = fetched.data();
  return fetched.size();
}

bool meet(Barrier& barrier, int count, bool vote) {
  barrier.votes += vote;
  if (++barrier.arrived == count) {
    barrier = {0, 0, barrier.generation + 1, barrier.votes > 0};
  } else {
    Fiber& fiber = *scheduler.running;
    fiber.blocked_on = &barrier.generation, fiber.generation = barrier.generation;
    yield();
    fiber.blocked_on = nullptr;
  }
  return barrier.any;
}

extern "C" void emulate(void (*kernel)(const void*), const void* parameters, int x, int y, int z,
                        int threads, int cluster) {
  fetched.clear();
  scheduler.kernel = kernel;
  scheduler.parameters = parameters;
  const std::unique_ptr<char[]> stacks(new char[kStackBytes * threads * cluster]);
  for (int k = 0; k < z; ++k) {
    for (int j = 0; j < y; ++j) {
      for (int i = 0; i < x; i += cluster) run_cluster(i, j, k, threads, cluster, stacks.get());
    }
  }
}

}  // namespace emulator
