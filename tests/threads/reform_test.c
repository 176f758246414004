/* Threads use other handles while one re-forms the world. Run these under ThreadSanitizer too. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/steady.h"
#include "tests/support/trial.h"

#define RANKS 4

/* It has a subgroup of its own, of all ranks, and makes its calls until it is told to stop. */
struct bystander {
    void (*call)(vb_comm *subgroup);
    vb_comm *subgroup;
    pthread_t thread;
    atomic_int rounds;
};

static atomic_bool stopping;

/* A call may work, or meet the old generation's failure, or find that generation over. */
static vb_status allow(vb_status status)
{
    CHECK_THAT(status == VB_OK || status == VB_ERR_PEER || status == VB_ERR_ABORTED ||
                   status == VB_ERR_INVALID,
               "a call gave %s", vb_status_name(status));
    return status;
}

static void query(vb_comm *subgroup)
{
    int size = vb_size(subgroup);
    CHECK(vb_rank(subgroup) < size && vb_local_rank(subgroup) < vb_local_size(subgroup));
    CHECK(vb_generation(subgroup) >= 0 && vb_restarts(subgroup) >= 0);
    vb_member member = {.size = sizeof member};
    for (int rank = 0; rank < size; rank++) {
        vb_status status = vb_get_member(subgroup, rank, &member);
        CHECK(status == VB_OK ? member.host[0] && member.pid : status == VB_ERR_INVALID);
    }
    for (int index = 0; index < vb_lost_count(subgroup); index++) {
        vb_status status = vb_get_lost(subgroup, index, &member);
        CHECK(status == VB_OK ? member.host[0] && member.pid : status == VB_ERR_INVALID);
    }
    counters_of(subgroup);
}

static void use_memory(vb_comm *subgroup)
{
    static char own[8192];
    void *chunk;
    size_t bytes;
    vb_pool *pool;
    MUST(vb_alloc(subgroup, 1 << 20, &chunk));
    MUST(vb_free(subgroup, chunk));
    MUST(vb_alloc_named(subgroup, 100, "bystander", &chunk));
    MUST(vb_free(subgroup, chunk));
    MUST(vb_register(subgroup, own, sizeof own));
    MUST(vb_deregister(subgroup, own));
    MUST(vb_pool_acquire(subgroup, &pool));
    MUST(vb_pool_alloc(pool, 100, &chunk));
    MUST(vb_pool_free(pool, chunk));
    MUST(vb_pool_alloc_named(pool, 100, "bystander", &chunk));
    MUST(vb_pool_free(pool, chunk));
    vb_pool_release(pool);
    MUST(vb_get_memory_dump(subgroup, &chunk, &bytes));
    free(chunk);
    MUST_GIVE(VB_ERR_INVALID, vb_dump_memory(subgroup, NULL)); /* no folder is set */
}

static void mark_steps(vb_comm *subgroup)
{
    static uint64_t step;
    void *data;
    size_t bytes;
    MUST(vb_step_begin(subgroup, ++step));
    MUST(vb_step_end(subgroup));
    MUST(vb_get_step_stats(subgroup, VB_STATS_STEP_STATS, &data, &bytes));
    free(data);
}

static void run_collectives(vb_comm *subgroup)
{
    enum { COUNT = 20000 };
    static int32_t in[RANKS * COUNT], out[RANKS * COUNT];
    size_t counts[RANKS] = {3, 0, COUNT, 1};
    void *outs[RANKS] = {out, NULL, out + COUNT, out + 2 * COUNT};
    int32_t one = 1;
    if (allow(vb_allreduce(subgroup, &one, &one, 1, VB_I32, VB_SUM, NULL, NULL)) == VB_OK)
        CHECK_EQ(one, vb_size(subgroup));
    allow(vb_reduce(subgroup, in, out, COUNT, VB_I32, VB_SUM, 0, NULL, NULL));
    allow(vb_reduce_scatter(subgroup, in, out, COUNT, VB_I32, VB_SUM, NULL, NULL));
    allow(vb_broadcast(subgroup, out, COUNT, VB_I32, 1, NULL, NULL));
    allow(vb_allgather(subgroup, in, out, COUNT, VB_I32, NULL, NULL));
    allow(vb_gather(subgroup, in, out, 5, VB_I32, 0, NULL, NULL));
    allow(vb_scatter(subgroup, in, out, 5, VB_I32, 0, NULL, NULL));
    allow(vb_alltoall(subgroup, in, out, COUNT, VB_I32, NULL, NULL));
    allow(vb_allgatherv(subgroup, in, out, counts, VB_I32, NULL, NULL));
    allow(vb_allgather_list(subgroup, in, outs, counts, VB_I32, NULL, NULL));
    allow(vb_barrier(subgroup, NULL, NULL));
}

static void note_done(vb_status status, void *done)
{
    allow(status);
    *(atomic_bool *)done = true;
}

static void use_work(vb_comm *subgroup)
{
    static char sent[100000], received[sizeof sent];
    static int32_t value;
    int rank = vb_rank(subgroup), size = vb_size(subgroup);
    vb_work *send, *receive, *allreduce;
    atomic_bool done = false;
    bool receives = allow(vb_recv(subgroup, received, sizeof received, VB_U8,
                                  (rank + size - 1) % size, 0, NULL, &receive)) == VB_OK;
    if (allow(vb_send(subgroup, sent, sizeof sent, VB_U8, (rank + 1) % size, 0, NULL, &send)) ==
        VB_OK) {
        while (vb_wait_for(send, 1) == VB_PENDING)
            continue;
        allow(vb_wait(send));
    }
    while (receives && vb_test(receive) == VB_PENDING)
        sleep_ms(1);
    if (receives)
        allow(vb_wait(receive));
    if (allow(vb_allreduce(subgroup, &value, &value, 1, VB_I32, VB_MAX, NULL, &allreduce)) ==
        VB_OK) {
        MUST(vb_on_done(allreduce, note_done, &done));
        vb_work_release(allreduce);
        while (!done)
            sleep_ms(1);
    }
}

static void make_subgroups(vb_comm *subgroup)
{
    vb_comm *made;
    if (allow(vb_split(subgroup, 0, 0, &made)) == VB_OK) {
        allow(vb_barrier(made, NULL, NULL));
        MUST(vb_finalize(made));
    }
    if (allow(vb_subgroup(subgroup, &(int){vb_rank(subgroup)}, 1, 0, &made)) == VB_OK)
        MUST(vb_finalize(made));
    MUST_GIVE(VB_ERR_INVALID, vb_reform(subgroup));
    MUST_GIVE(VB_ERR_INVALID, vb_admit(subgroup, NULL));
    MUST_GIVE(VB_ERR_INVALID, vb_leave(subgroup));
}

static void abort_once_failed(vb_comm *subgroup)
{
    if (allow(vb_barrier(subgroup, NULL, NULL)) != VB_OK)
        MUST(vb_abort(subgroup, "too late"));
}

static void *stand_by(void *argument)
{
    struct bystander *bystander = argument;
    while (!stopping) {
        bystander->call(bystander->subgroup);
        if (++bystander->rounds % 8 == 0)
            sleep_ms(1);
    }
    MUST(vb_finalize(bystander->subgroup));
    return NULL;
}

static void await_round(struct bystander *bystanders, int count)
{
    for (int i = 0; i < count; i++)
        for (int seen = bystanders[i].rounds; bystanders[i].rounds == seen;)
            sleep_ms(1);
}

static void reform_among_bystanders(vb_comm *comm, int victim)
{
    struct bystander bystanders[] = {
        {query},          {use_memory},      {mark_steps},       {use_work},
        {make_subgroups}, {run_collectives}, {abort_once_failed}};
    enum { COUNT = sizeof bystanders / sizeof *bystanders };
    int rank = vb_rank(comm);
    stopping = false;
    for (int i = 0; i < COUNT; i++)
        MUST(vb_split(comm, 0, 0, &bystanders[i].subgroup));
    for (int i = 0; i < COUNT; i++)
        CHECK(pthread_create(&bystanders[i].thread, NULL, stand_by, &bystanders[i]) == 0);
    await_round(bystanders, COUNT);
    job_meet();

    if (rank == victim)
        job_signal(victim, SIGKILL);
    while (victim >= 0 && vb_barrier(comm, NULL, NULL) == VB_OK)
        continue;
    MUST(vb_reform(comm));
    await_round(bystanders, COUNT);
    trial_pass(comm, (struct trial){.form = FORM_ALLREDUCE, .count = 50000, .dtype = VB_I32});
    stopping = true;
    for (int i = 0; i < COUNT; i++)
        pthread_join(bystanders[i].thread, NULL);
}

JOB(reform, lets_threads_make_every_call_on_other_handles, .ranks = RANKS, .networks = ON_EACH,
    .settings = "VERBENA_TRACE_LEVEL=1")
{
    reform_among_bystanders(comm, RANKS - 1);
    reform_among_bystanders(comm, -1);
    reform_among_bystanders(comm, 2);
    CHECK_EQ(vb_size(comm), RANKS - 2);
    CHECK_EQ(vb_generation(comm), 3);
}

JOB(reform, is_not_undone_by_an_abort_on_an_old_subgroup, .ranks = 2)
{
    vb_comm *old;
    MUST(vb_split(comm, 0, 0, &old));
    job_meet();
    MUST(vb_reform(comm));
    MUST(vb_abort(old, NULL));
    MUST(vb_barrier(comm, NULL, NULL));
    MUST(vb_finalize(old));
}

JOB(reform, leaves_each_failed_work_its_own_error, .ranks = 1)
{
    static const char *const reasons[] = {"the first reason", "the second reason"};
    vb_work *works[2];
    for (int i = 0; i < 2; i++) {
        MUST(vb_recv(comm, NULL, 0, VB_U8, 0, 0, NULL, &works[i]));
        MUST(vb_abort(comm, reasons[i]));
        MUST(vb_reform(comm));
    }
    for (int i = 0; i < 2; i++)
        MUST_FAIL(VB_ERR_ABORTED, vb_wait(works[i]), reasons[i]);
}
