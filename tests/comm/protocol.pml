/* The reuse of slots in csrc/collective/, as docs/protocol.md describes it.
 *
 * A process is one block of one rank, through all the calls. Each call's channel, route and row
 * count are chosen freely, and the last rank owns no rows. A cell holds the call and phase that
 * wrote it. Reading another's fails an assertion; a signal lost before it is seen is a deadlock.
 * With FAILURES, a block may also give up a wait, as it does on a timeout or an abort.
 * Memory is sequentially consistent here: test_ptx.py checks the orderings that justify that.
 */

#ifndef RANKS
#define RANKS 3
#endif
#ifndef BLOCKS
#define BLOCKS 1
#endif
#ifndef CALLS
#define CALLS 5
#endif
#ifndef ROWS
#define ROWS 2
#endif
#ifndef STREAMS /* a block may take a two-shot push's rows as streaming_sum.h does */
#define STREAMS false
#endif
#ifndef INBOX_SLOTS
#define INBOX_SLOTS 2
#endif
#ifndef STAGING_SLOTS
#define STAGING_SLOTS 2
#endif
#ifndef HEADER_SLOTS
#define HEADER_SLOTS 2
#endif
#ifndef SIGNAL_SLOTS
#define SIGNAL_SLOTS 2
#endif
#ifndef SKIP_HEADERS
#define SKIP_HEADERS false
#endif
#ifndef SKIP_SIGNALS /* of this phase */
#define SKIP_SIGNALS 2
#endif
#ifndef SKIP_POLLS
#define SKIP_POLLS false
#endif
#ifndef SKIP_EMPTYING
#define SKIP_EMPTYING false
#endif

#ifndef FAILURES
#define FAILURES false
#endif
#ifndef SEND_WHEN_BROKEN
#define SEND_WHEN_BROKEN false
#endif
#ifndef READ_WHEN_FAILED
#define READ_WHEN_FAILED false
#endif

#define WRAP 8 /* a power of two, like the real counter's; the third call's number is 0 */
#define NUMBER ((call + WRAP - 2) % WRAP)
#define EPOCH (call + 1)
#define DATA(phase) (2 * EPOCH + phase)
#define OWNER(row) (row % (RANKS - 1))

#define TO_ALL 1
#define TWO_SHOT 2 /* a row here stands for a segment too */
#define SCATTER 3 /* an all-to-all has the same accesses */
#define GATHER 4

typedef Plan {
  byte route, rows;
  bool push
};
Plan plans[CALLS];
#define plan plans[call]

#define INBOX_CELLS (RANKS * INBOX_SLOTS * (RANKS + 1) * ROWS)
#define STAGING_CELLS (RANKS * STAGING_SLOTS * ROWS)
#define HEADER_CELLS (RANKS * HEADER_SLOTS * RANKS)
#define SIGNAL_CELLS (RANKS * SIGNAL_SLOTS * 2 * BLOCKS * RANKS)
byte inboxes[INBOX_CELLS], stagings[STAGING_CELLS], headers[HEADER_CELLS], signals[SIGNAL_CELLS];
hidden byte i, ranks_done;
byte finished[RANKS]; /* blocks, over all calls */
bool broken[RANKS], any_broken;

/* As in layout.cc, places depend on the call's size, and results follow the senders' terms. */
#define INBOX_START(at) ((at * INBOX_SLOTS + NUMBER % INBOX_SLOTS) * (RANKS + 1) * ROWS)
#define INBOX(at, sender, phase) \
  inboxes[INBOX_START(at) + (phase -> RANKS : sender) * plan.rows + row]
#define STAGING(at) stagings[(at * STAGING_SLOTS + NUMBER % STAGING_SLOTS) * ROWS + row]
#define HEADER(at, sender) headers[(at * HEADER_SLOTS + NUMBER % HEADER_SLOTS) * RANKS + sender]
#define SIGNAL(at, phase, sender) \
  signals[(((at * SIGNAL_SLOTS + NUMBER % SIGNAL_SLOTS) * 2 + phase) * BLOCKS + block) * RANKS + sender]

#define EACH_PEER(step) peer = 0; do :: peer < RANKS -> step; peer++ :: else -> break od; peer = 0
#define EACH_ROW(step) \
  row = block; do :: row < plan.rows -> step; row = row + BLOCKS :: else -> break od; row = 0
#define WHEN(condition, step) if :: condition -> step :: else fi

/* The first failure comes at any wait, and later ones when nothing else can move. A failed block
 * waits no more, and its rank's later calls start as failed. */
#define GIVES_UP (FAILURES && (!any_broken || timeout))
#define AWAIT(condition) \
  if :: failed :: !failed && (condition) \
     :: !failed && GIVES_UP -> failed = true; broken[rank] = true; any_broken = true fi
#define SENDS (!failed || SEND_WHEN_BROKEN)
#define EXPECT(cell, phase) assert((failed && !READ_WHEN_FAILED) || cell == DATA(phase))

/* The first block to reach a call chooses it for all. Only a push takes the one-shot route. */
inline choose_plan() {
  if
  :: plan.route = TO_ALL; plan.push = true
  :: if :: plan.route = TWO_SHOT :: plan.route = SCATTER :: plan.route = GATHER fi;
     if :: plan.push = true :: !STREAMS -> plan.push = false fi
  fi;
  if :: plan.rows = 0 :: plan.rows = 1 :: plan.rows = ROWS fi
}

inline put(phase, to_all) {
  if
  :: !SENDS
  :: SENDS && plan.push -> EACH_PEER(WHEN(to_all || peer == OWNER(row), INBOX(peer, rank, phase) = DATA(phase)))
  :: else -> STAGING(rank) = DATA(phase)
  fi
}

inline fetch(phase) {
  if
  :: plan.push ->
     AWAIT(SKIP_POLLS || INBOX(rank, peer, phase) != 0);
     EXPECT(INBOX(rank, peer, phase), phase);
     WHEN(!SKIP_EMPTYING, INBOX(rank, peer, phase) = 0)
  :: else -> EXPECT(STAGING(peer), phase)
  fi
}

inline flush(phase) {
  atomic {
    WHEN(!plan.push && SENDS, EACH_PEER(SIGNAL(peer, phase, rank) = EPOCH))
  };
  atomic {
    WHEN(phase == 0 && !SKIP_HEADERS, EACH_PEER(AWAIT(HEADER(rank, peer) == EPOCH)));
    WHEN(!plan.push && phase != SKIP_SIGNALS, EACH_PEER(AWAIT(SIGNAL(rank, phase, peer) == EPOCH)))
  }
}

inline sum_and_relay() {
  EACH_PEER(fetch(0));
  WHEN(plan.route == TWO_SHOT, put(1, true))
}

/* In each turn it sends a row, sums the one before, and takes the result of the one before that. */
#define IN_TURN(lag, step) \
  WHEN(turn >= lag && block + (turn - lag) * BLOCKS < plan.rows, \
       row = block + (turn - lag) * BLOCKS; step; row = 0)

inline stream_rows() {
  do
  :: atomic {
       turn < (plan.rows + BLOCKS - 1 - block) / BLOCKS + 2;
       IN_TURN(0, put(0, false));
       WHEN(turn == 1, flush(0));
       IN_TURN(2, peer = OWNER(row); fetch(1); peer = 0);
       IN_TURN(1, WHEN(OWNER(row) == rank, sum_and_relay()));
       turn++
     }
  :: else -> break
  od;
  turn = 0
}

/* Other blocks may run between these steps, and wherever one has to wait. */
inline phase_by_phase() {
  d_step {
    EACH_ROW(WHEN(plan.route != GATHER || OWNER(row) == rank,
                  put(0, (plan.route == TO_ALL || plan.route == GATHER))))
  };
  flush(0);
  atomic {
    if
    :: plan.route == GATHER -> EACH_ROW(peer = OWNER(row); fetch(0); peer = 0)
    :: else -> EACH_ROW(WHEN(plan.route == TO_ALL || OWNER(row) == rank, sum_and_relay()))
    fi
  };
  WHEN(plan.route == TWO_SHOT, flush(1); atomic { EACH_ROW(peer = OWNER(row); fetch(1); peer = 0) })
}

inline run_block() {
  d_step {
    WHEN(block == 0, EACH_PEER(HEADER(peer, rank) = EPOCH))
  };
  if
  :: STREAMS && plan.push && plan.route == TWO_SHOT && plan.rows -> stream_rows()
  :: true -> phase_by_phase()
  fi
}

/* No part of the protocol. Once all have finished a call, what it wrote is as wrong for any reader
 * as 0 is, so erasing it merges states that behave alike. An inbox is left as it is, unless its rank is
 * broken and so will use nothing in it. */
#define ERASE(cells, size, per_epoch) \
  for (i : 0 .. size - 1) { WHEN(cells[i] / per_epoch == EPOCH, cells[i] = 0) }

inline forget_call() {
  plan.route = 0; plan.rows = 0; plan.push = false;
  for (i : 0 .. INBOX_CELLS - 1) { WHEN(broken[i / (INBOX_CELLS / RANKS)], inboxes[i] = 0) };
  ERASE(stagings, STAGING_CELLS, 2);
  ERASE(headers, HEADER_CELLS, 1);
  ERASE(signals, SIGNAL_CELLS, 1)
}

active [RANKS * BLOCKS] proctype blocks() {
  byte rank = _pid / BLOCKS, block = _pid % BLOCKS;
  byte call, row, peer, turn;
  bool failed;
  do
  :: call == CALLS -> break
  :: atomic {
       call < CALLS && finished[rank] >= call * BLOCKS; /* a stream runs one kernel at a time */
       failed = broken[rank];
       WHEN(plan.route == 0 && SENDS, choose_plan())
     };
     WHEN(SENDS && (block == 0 || block < plan.rows), run_block());
     d_step {
       finished[rank]++;
       failed = false;
       ranks_done = 0;
       for (i : 0 .. RANKS - 1) { ranks_done = ranks_done + (finished[i] >= EPOCH * BLOCKS) };
       WHEN(ranks_done == RANKS, forget_call());
       call++
     }
  od
}
