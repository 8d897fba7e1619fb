"""The bits of a job's 64 flags. The tensors in operands.py have more, which say what is given."""

# Options, which a caller of the FFI passes. They have bits 0 to 15.
ROUND_SUM = 1 << 0
ROUND_BEFORE_WEIGHT = 1 << 1
PDL = 1 << 2
SCALE_PER_ROW = 1 << 3
SCALE_PER_BLOCK = 1 << 4
POWER_OF_TWO = 1 << 5
OUT_IS_X = 1 << 6
RESIDUAL_OUT_IS_RESIDUAL = 1 << 7
HOLD_DEPENDENTS = 1 << 8
SHARDED_RESIDUAL = 1 << 9
PASS_THROUGH = 1 << 10
UNROUNDED_SUM = 1 << 11  # a post_weight does not imply ROUND_SUM
# With the two that say what shares a scale, these name a row of formats.py.
PACKED_SCALES = 1 << 12
MX_SCALES = 1 << 13
FP4 = 1 << 14
INT8 = 1 << 15

FP8_E5M2 = 1 << 25

# When a native kernel lets its PDL dependents start, if before it has its sum of squares. One
# that arrives early is slow to wake, so the best moment has it arrive just in time.
RELEASE_AT_START = 1 << 26
RELEASE_ONCE_LOADED = 1 << 27
RELEASE_ONCE_SHUFFLED = 1 << 28
RELEASE_ONCE_NUMBERED = 1 << 29  # a collective's, before it has sent or waited
PREFETCH = 1 << 30  # start on the inputs while the kernel before ends

BITS = {name: value for name, value in vars().items() if name.isupper()}
OPTIONS = {name: value for name, value in BITS.items() if value < 1 << 16}

COLLECTIVE_OPTIONS = sum(OPTIONS.values())
LOCAL_OPTIONS = COLLECTIVE_OPTIONS & ~(HOLD_DEPENDENTS | SHARDED_RESIDUAL)
# No kernel sees these.
HOST_OPTIONS = OUT_IS_X | RESIDUAL_OUT_IS_RESIDUAL | SHARDED_RESIDUAL | UNROUNDED_SUM
SCHEDULING_FLAGS = PDL | HOLD_DEPENDENTS  # every kernel serves these
