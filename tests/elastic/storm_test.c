/* Ranks die at random moments, which fall in votes, joins and admissions as well. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/elastic/team.h"

#define PROCESSES 8
#define MORTALS 5
#define GENERATIONS_MAX 4096

struct shared {
    atomic_int stage, starters, deaths;
    _Atomic uint32_t
        members[GENERATIONS_MAX]; /* as the first rank to finish a sum there saw them */
};

/* Some deaths follow the last within milliseconds, and others leave time to re-form. */
static void *die_in_turn(void *argument)
{
    int process = (int)(intptr_t)argument;
    struct shared *shared = job_shared();
    stage_await(1);
    while (shared->deaths < process)
        usleep(200);
    usleep((unsigned)(now_ms() * 7919 + getpid()) % (process % 2 ? 5000 : 40000));
    shared->deaths++;
    job_signal(process, SIGKILL);
    return NULL;
}

static vb_status step(vb_comm *comm, int process, uint32_t *members)
{
    struct shared *shared = job_shared();
    *members = BIT(process);
    vb_status status = vb_allreduce(comm, members, members, 1, VB_U32, VB_SUM, NULL, NULL);
    if (status != VB_OK)
        return status;
    uint32_t first = 0;
    CHECK(vb_generation(comm) < GENERATIONS_MAX);
    CHECK_EQ(__builtin_popcount(*members), vb_size(comm));
    CHECK(atomic_compare_exchange_strong(&shared->members[vb_generation(comm)], &first, *members) ||
          first == *members);
    return VB_OK;
}

/* Five start the job, and the rest come in as room is made. A joiner that dies before its
 * neighbours have mapped its liveness page leaves no vote, so no more of them die than a quorum can
 * spare. */
JOB(storm, leaves_one_group_of_all_that_live, .ranks = PROCESSES, .networks = ON_SHM | ON_TCP,
    .joins_itself = true,
    .settings = "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=5 VERBENA_LAST_CALL_MS=600000")
{
    bool starter = rank < 3 || rank == MORTALS || rank == MORTALS + 1;
    pthread_t reaper;
    if (rank < MORTALS)
        CHECK(pthread_create(&reaper, NULL, die_in_turn, (void *)(intptr_t)rank) == 0);
    unsetenv("WORLD_SIZE");
    stage_await(!starter);
    comm = team_join();
    if (starter && ++((struct shared *)job_shared())->starters == 5)
        stage_reach(1);
    for (uint32_t members = 0;;) {
        vb_status status = step(comm, rank, &members);
        if (status == VB_OK && members == BIT(PROCESSES) - BIT(MORTALS))
            break;
        if (status == VB_OK)
            status = vb_admit(comm, NULL);
        if (status != VB_OK) {
            CHECK_EQ(status, VB_ERR_PEER);
            MUST(vb_reform(comm));
        }
        usleep(500);
    }
    job_meet(); /* one that still waited would outlive the job */
    MUST(vb_finalize(comm));
}
