"""The control words that start a workspace of the Iris transport, as int64 offsets."""

from normfuse.spec import constants

TICKET_BITS = 16
MAX_PROGRAMS = 4096
STATUS_PERIOD_NS = 5_000_000

TICKETS = 0
FINISHED = 16
BROKEN = 17
SIGNALS = 32

# Lines of signals: two for the call's header, and then two phases for each program.
SIGNATURE_LINE = 0
HEADER_LINE = 1
PROGRAM_LINES = 2
LINES = PROGRAM_LINES + 2 * MAX_PROGRAMS

CONTROL_BYTES = 8 * (SIGNALS + 2 * LINES * constants.MAX_RANKS)
