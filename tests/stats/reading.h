/* What the tests of step statistics share. Their jobs run in a fresh working directory. */
#pragma once

#include "stats/format.h"
#include "tests/support/job.h"

#define FOLDER "out/steps"
#define TO_FILES "VERBENA_STEP_STATS=" FOLDER

void enter_scratch(void);
void leave_scratch(void);
#define SUITE_IN_SCRATCH(suite) TestSuite(suite, .init = enter_scratch, .fini = leave_scratch)

/* ---- For ranks. What these give holds until the next call of either. ---- */

typedef Tensorflow__NodeExecStats Node;

const Tensorflow__DeviceStepStats *last_step(vb_comm *comm);
const Tensorflow__StepStats *read_file(uint64_t member);

uint64_t own_id(vb_comm *comm);
const char *file_of(uint64_t member);
const char *header_of(const Tensorflow__DeviceStepStats *piece);
/* The number after "name=" in a label or a header. */
int64_t attribute(const char *text, const char *name);
/* Over nodes whose label holds the text: their number, or the sum of an attribute. */
int64_t sum_nodes(const Tensorflow__DeviceStepStats *piece, const char *text, const char *name);
int64_t sum_file(const Tensorflow__StepStats *file, const char *text, const char *name);

void allreduce_named(vb_comm *comm, void *buffer, size_t floats, const char *name);
/* A step of so many 8-byte allreduces. */
void small_step(vb_comm *comm, uint64_t step, int operations);

/* For three processes in a job of two. In replace_first, process 0 dies and process 1 re-forms.
 * Process 2 waits for that in join_or_replace. */
vb_comm *join_or_replace(int process);
void replace_first(vb_comm *comm, int process);
