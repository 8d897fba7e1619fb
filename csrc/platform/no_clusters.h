// What Hopper's launch ordering and clusters reduce to on a GPU that has neither.
#pragma once

namespace normfuse::gpu {

NORMFUSE_DEVICE void wait_for_producers() {}
NORMFUSE_DEVICE void release_dependents() {}
NORMFUSE_DEVICE void prefetch_span(const void*, int) {}

NORMFUSE_DEVICE int cluster_blocks() { return 1; }
NORMFUSE_DEVICE int cluster_rank() { return 0; }
NORMFUSE_DEVICE int cluster_x() { return block_x(); }

// Never called: a lone CTA exchanges through plain shared memory.
NORMFUSE_DEVICE void mbarrier_init(uint64_t*) {}
NORMFUSE_DEVICE void mbarrier_expect(uint64_t*, int) {}
NORMFUSE_DEVICE void store_async(uint64_t*, int, uint32_t*, uint32_t) {}
NORMFUSE_DEVICE void mbarrier_wait(uint64_t*, int) {}
NORMFUSE_DEVICE void cluster_arrive() {}
NORMFUSE_DEVICE void cluster_wait() {}

}  // namespace normfuse::gpu
