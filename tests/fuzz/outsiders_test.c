/* Callers without the token, or of another job, do no harm. The last rank plays them. */
#include <sys/resource.h>

#include "base/fd.h"
#include "tests/fuzz/target.h"
#include "tests/support/job.h"

#define CALLS_PER_PORT 60
/* The silent callers at one rank's three ports would use up its descriptors. */
#define DESCRIPTORS 128
#define SILENT_PER_PORT 50

static int silent[16 * SILENT_PER_PORT];
static size_t silent_count;

static void besiege(const struct target *target)
{
    check_context("besieging a port of kind %d", target->kind);
    for (int i = 0; i < CALLS_PER_PORT * garble_scale(); i++)
        target_pester(target, false);
    for (int i = 0; i < SILENT_PER_PORT; i++)
        silent[silent_count++] = target_call(target);
}

static void check_sum(vb_comm *comm)
{
    int32_t sum = vb_rank(comm) + 1;
    MUST(vb_allreduce(comm, &sum, &sum, 1, VB_I32, VB_SUM, NULL, NULL));
    CHECK_EQ(sum, 6);
}

static void withstand(vb_comm *comm, int rank, int size)
{
    bool has_token = getenv("VERBENA_TOKEN");
    garble_seed(rank);
    if (rank < size - 1) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) == 0);
    } else {
        if (has_token)
            garble_learn_text("job_name", getenv("VERBENA_JOB_ID"));
        struct target endpoint = target_at_endpoint();
        besiege(&endpoint);
    }

    comm = job_join();
    const struct target_list *targets = targets_share(comm);
    /* With a token, it is no help to know everything else. */
    if (has_token)
        targets_learn_secrets(comm);
    for (int victim = 0; rank == size - 1 && victim < size; victim++)
        for (size_t i = 0; i < targets[victim].count; i++)
            besiege(&targets[victim].items[i]);
    job_meet();

    /* Links and votes get through the crowd. */
    check_sum(comm);
    CHECK_EQ(vb_generation(comm), 0);
    job_meet();
    MUST(vb_reform(comm));
    check_sum(comm);
    MUST(vb_finalize(comm));
    while (silent_count)
        fd_close(&silent[--silent_count]);
}

#define WITHSTAND(name, more)                                                                      \
    JOB_OF(outsiders, name, withstand, .ranks = 3, .networks = ON_SHM_AND_TCP,                     \
           .joins_itself = true, .deadline_s = 600, .settings = "VERBENA_JOB_ID=besieged " more)
#define BOUNDS "VERBENA_MIN_REPLICAS=3 VERBENA_MAX_REPLICAS=3"

WITHSTAND(with_a_token, "VERBENA_TOKEN=secret")
WITHSTAND(without_a_token, "")
WITHSTAND(of_an_elastic_job_with_a_token, BOUNDS " VERBENA_TOKEN=secret")
WITHSTAND(of_an_elastic_job_without_a_token, BOUNDS)
