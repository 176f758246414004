/* Tests of several ranks, written as one rank's program:
 *
 *     JOB(allreduce, sums_the_ranks, .ranks = 3, .networks = ON_EACH)
 *     {
 *         int32_t value = rank;
 *         MUST(vb_allreduce(comm, &value, &value, 1, VB_I32, VB_SUM, NULL, NULL));
 *         CHECK_EQ(value, 3);
 *     }
 *
 * Each rank is a fresh process of the test program, with `comm`, `rank` and `size` in scope. The
 * harness joins the job, checks the transports, runs the body and finalizes. A rank fails if it
 * writes to stdout, or leaves a thread, descriptor or mapped region behind. A failed job shows
 * where each rank stood, and its stderr. Ranks use the checks of check.h, and cannot call
 * Criterion. Keep static arrays small: the leak check of every rank of the suite reads all of them.
 */
#pragma once

#include <criterion/criterion.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "tests/support/check.h"
#include "verbena.h"

#define JOB_RANKS_MAX 16
#define JOB_SHARED_BYTES (1 << 20)

enum network {
    ON_SHM = 1 << 0, /* by default, with no VERBENA_TRANSPORT */
    ON_TCP = 1 << 1,
    ON_TCP6 = 1 << 2,
    ON_SHM_AND_TCP = 1 << 3,
    ON_VERBS = 1 << 4,
    ON_SHM_AND_VERBS = 1 << 5,
};
#define ON_EACH (ON_SHM | ON_TCP | ON_SHM_AND_TCP)

struct job {
    void (*main)(vb_comm *comm, int rank, int size);
    /* The job runs once for each size from `ranks` to `up_to`, on each network. */
    int ranks, up_to;
    unsigned networks; /* ON_SHM if none */
    /* A letter for each rank, its VERBENA_HOST_ID on a mixed network. By default hosts are unequal,
     * and their ranks interleaved. */
    const char *hosts;
    /* Spreads the job over guests or namespaces, all of which run the same tests in order, one at a
     * time. It has a digit for each rank: the $NODE that starts it, at address 192.0.2.(NODE+1). */
    const char *nodes;
    /* "NAME=value NAME=value" for the ranks' environment; "2:NAME=value" is for rank 2 alone. */
    const char *settings;
    void (*before_init)(int rank, int size);
    bool joins_itself;    /* the body gets no comm, and calls vb_init and vb_finalize */
    bool ends_in_failure; /* the body ends the generation, so vb_finalize may give an error */
    int deadline_s;       /* for each run; 120 if 0 */
};

#define JOB(suite, name, ...)                                                                      \
    static void suite##_##name##_main(vb_comm *comm, int rank, int size);                          \
    JOB_OF(suite, name, suite##_##name##_main, __VA_ARGS__)                                        \
    static void suite##_##name##_main(vb_comm *comm, int rank, int size)

/* For a body that several tests share. */
#define JOB_OF(suite, name, body, ...)                                                             \
    Test(suite, name)                                                                              \
    {                                                                                              \
        static const struct job job = {.main = (body), __VA_ARGS__};                               \
        job_run(&job);                                                                             \
    }

/* The job must be static: its ranks find it by its place in the program. */
void job_run(const struct job *job);

/* ---- For ranks. Those that involve others reach only the ranks of this node. ---- */

enum network job_network(void);
/* Where the job's rendezvous server listens. */
int job_port(void);
/* vb_init from the environment, and a check of the transport to each peer. */
vb_comm *job_join(void);
/* Zeroed memory that the ranks share. */
void *job_shared(void);
/* A barrier outside the library, among the ranks that have not ended. */
void job_meet(void);
/* A rank that gets SIGKILL this way does not fail the job. SIGSTOP returns once it has stopped. */
void job_signal(int rank, int signal);
/* What this rank has written to stderr. The text holds until the next call. */
const char *job_stderr(void);
int job_count_descriptors(void);
/* Fails if the rank has a thread, descriptor or mapped region that it did not start with. */
void job_check_nothing_left(void);

int64_t now_ms(void);
void sleep_ms(int64_t milliseconds);
