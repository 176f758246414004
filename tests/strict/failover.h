/* What the files of the suite `failover` share. Its rails fail and return in the middle of
 * operations.
 *
 * These tests mostly wait, so tests/strict/run starts them side by side. On a busy machine a probe
 * may be late, and a rail then sits out for a while. So they wait for what must come to pass. */
#pragma once

#include "tests/strict/rail_profiles.h"
#include "tests/support/steady.h"
#include "tests/support/sweep.h"

#define BYTES (96 * KIB + 5)
#define PATIENCE_MS 90000
#define WARNS "VERBENA_DEBUG=warn"
#define QUICK WARNS " VERBENA_IB_FAILOVER_MS=1000"
#define WITH_TCP .hosts = "ab", .networks = ON_SHM_AND_VERBS, .joins_itself = true

enum { TCP = 1, SPARE = 1 << SPARE_PORT, MAIN = 1 << STRICT_PORT, BOTH = SPARE | MAIN };

/* Eager, in parts and large; staged and not. A sum shows a message that is taken twice. */
void transfer(vb_comm *comm);
/* Until large messages take just those ways. */
void transfer_until_on(vb_comm *comm, unsigned ways);
bool all_agree(vb_comm *comm, bool holds);
vb_rail rail_of(vb_comm *comm, int port);
int count_warnings(const char *words);
/* Checks that the job is still in its first generation, and leaves nothing behind. */
void leave(vb_comm *comm);
