"""The limits and codes that Python, Triton, C++ and CUDA share."""

ABI_VERSION = 1  # released headers test for equality, so the FFI grows by its named tail instead
MAX_WIDTH = 1 << 20
MAX_RANKS = 16
MAX_DEVICES = 64
SCALE_BLOCK = 128

MX_BLOCK = 32
NVFP4_BLOCK = 16
SWIZZLE_ROWS = 128  # in a tile of swizzled scales, which has 4 for each row
PADDED_ROWS = 4  # GEMMs take FP8's block scales for a multiple of this many rows
# A scale's place is its row, shifted by this, plus its column. That is linear in both, so launchers
# step through places as they do through a tensor, whatever the layout.
PLACE_SHIFT = 16

MAX_DIMS = 64
MAX_THREADS = 512  # in a CTA of a native kernel
MAX_CLUSTER = 8
MAX_LAUNCH_ROWS = 1 << 22  # HIP limits a grid to 2^32 threads
SMALLEST_AMAX = 1e-10
LOG2_E = 1.4426950408889634
POSITION_AXES = 3  # of a multimodal position: time, height and width
NO_EXPERT = -1  # an index that is skipped

# Elements that a thread moves at once. An aligned kernel needs its width and strides to be
# multiples of this, unit column strides, and 16-byte pointers.
VECTOR = 8

# Collective operations.
ALL_REDUCE = 0
REDUCE_SCATTER = 1
ALL_GATHER = 2
ALL_TO_ALL = 3

# The native transport's default push_limit, for each of a rank's SMs. docs/protocol.md has why.
PUSH_BYTES_PER_SM = 32 << 10
PAIR_PUSH_BYTES_PER_SM = 128 << 10  # between two ranks

# The eighths of a shared GPU's SMs that ranks may hold while they wait for a late one. Blocks
# spread over the TPCs, which are pairs of SMs, and a cluster cannot start while each holds one.
WAITING_EIGHTHS = 3

# What a failed collective records about a rank.
RANK_MISSING = 1
RANK_DISAGREES = 2
CALLS_OVERLAP = 3
ABORTED = 4  # the host writes this one, in its own rank's word, and the kernels' waits then end
CAUSE_MASK = 0xFF

# A host that is leaving sets this bit in that word, and waits then time out this soon.
LEAVING = 1 << 24
LEAVING_TIMEOUT_NS = 500_000_000

# The gradients that a backward pass writes.
WANT_X = 1 << 0
WANT_RESIDUAL = 1 << 1
WANT_WEIGHT = 1 << 2
WANT_GATE = 1 << 3
