/* Groups that share a session. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/steady.h"
#include "tests/support/sweep.h"

static vb_comm *split(vb_comm *comm, int color, int key)
{
    vb_comm *subgroup;
    MUST(vb_split(comm, color, key, &subgroup));
    return subgroup;
}

static vb_member member_of(vb_comm *comm, int rank)
{
    vb_member member = {.size = sizeof member};
    MUST(vb_get_member(comm, rank, &member));
    return member;
}

JOB(subgroups, are_ordered_by_key_and_then_by_rank, .ranks = 6, .networks = ON_SHM_AND_TCP,
    .hosts = "aabbab")
{
    static const int colors[] = {7, 0, 7, VB_NO_COLOR, 7, 7}, keys[] = {5, 0, -1, 0, 5, 2};
    static const int32_t order[] = {2, 5, 0, 4};
    vb_comm *subgroup = split(comm, colors[rank], keys[rank]);
    CHECK_EQ(vb_size(subgroup), rank == 3 ? -1 : rank == 1 ? 1 : 4);
    if (colors[rank] == 7) {
        int32_t mine = rank, all[4];
        CHECK_EQ(order[vb_rank(subgroup)], rank);
        CHECK_EQ(vb_local_size(subgroup), 2);
        CHECK_EQ(vb_local_rank(subgroup), vb_rank(subgroup) % 2);
        MUST(vb_allgather(subgroup, &mine, all, 1, VB_I32, NULL, NULL));
        for (int i = 0; i < 4; i++) {
            vb_member inner = member_of(subgroup, i), outer = member_of(comm, order[i]);
            CHECK_EQ(all[i], order[i]);
            CHECK(inner.id == outer.id && inner.pid == outer.pid);
            CHECK(strcmp(inner.transport, outer.transport) == 0);
        }
    }
    if (subgroup)
        MUST(vb_finalize(subgroup));
}

JOB(subgroups, pass_the_sweep_when_nested, .ranks = 7, .networks = ON_EACH)
{
    vb_comm *half = split(comm, rank % 2, -rank);
    vb_comm *quarter = split(half, vb_rank(half) / 2, 0);
    sweep_run(half, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 256 << 10});
    MUST(vb_finalize(half));
    sweep_run(quarter, (struct sweep){.trials = 19, .max_bytes = 256 << 10});
    MUST(vb_finalize(quarter));
}

/* Rows, columns and a copy of the whole group, which each rank starts in an order of its own. */
JOB(subgroups, run_at_the_same_time, .ranks = 6, .networks = ON_EACH)
{
    vb_comm *groups[] = {comm, split(comm, rank / 3, 0), split(comm, rank % 3, 0),
                         split(comm, 0, 0)};
    for (int round = 0; round < 28; round++) {
        struct trial_run *runs[4];
        for (int i = 0; i < 4; i++) {
            int group = (i + rank + round) % 4;
            struct trial trial = {.seed = round * 4 + group,
                                  .form = (round + group) % 2 ? FORM_ALLREDUCE : FORM_ALLTOALL,
                                  .count = (size_t)3 << round % 16,
                                  .dtype = VB_F32,
                                  .algo = round % ALGO_COUNT};
            runs[i] = trial_start(groups[group], &trial, false);
        }
        for (int i = 3; i >= 0; i--)
            trial_finish(runs[i]);
    }
    for (int i = 1; i < 4; i++)
        MUST(vb_finalize(groups[i]));
}

JOB(subgroups, an_idle_one_does_not_block_the_link, .ranks = 2, .networks = ON_EACH)
{
    enum { COUNT = 2000 };
    static int32_t values[COUNT][64];
    static vb_work *works[COUNT];
    vb_comm *idle = split(comm, 0, 0);
    for (int i = 0; i < COUNT && rank == 0; i++) {
        values[i][63] = i;
        MUST(vb_broadcast(idle, values[i], 64, VB_I32, 0, NULL, &works[i]));
    }
    job_meet();
    sweep_run(comm, (struct sweep){.trials = 38, .max_bytes = 256 << 10});
    for (int i = 0; i < COUNT; i++) {
        MUST(rank == 0 ? vb_wait(works[i])
                       : vb_broadcast(idle, values[i], 64, VB_I32, 0, NULL, NULL));
        CHECK_EQ(values[i][63], i);
    }
    MUST(vb_finalize(idle));
}

JOB(subgroups, keep_their_messages_apart, .ranks = 2, .networks = ON_EACH)
{
    vb_comm *reversed = split(comm, 0, -rank);
    int32_t value;
    vb_received received;
    vb_opts opts = VB_OPTS_INIT;
    opts.received = &received;
    MUST(vb_send(comm, &(int32_t){1}, 1, VB_I32, !rank, 0, NULL, NULL));
    MUST(vb_send(reversed, &(int32_t){2}, 1, VB_I32, rank, 0, NULL, NULL));
    MUST(vb_recv(reversed, &value, 1, VB_I32, VB_ANY_SOURCE, 0, &opts, NULL));
    CHECK(value == 2 && received.source == rank);
    MUST(vb_recv(comm, &value, 1, VB_I32, VB_ANY_SOURCE, 0, &opts, NULL));
    CHECK(value == 1 && received.source == !rank);
    MUST(vb_finalize(reversed));
}

JOB(subgroups, share_the_pool_and_the_links, .ranks = 3, .networks = ON_EACH)
{
    trial_pass(comm, (struct trial){.form = FORM_ALLTOALL, .count = 1, .dtype = VB_I32});
    vb_comm *copy = split(comm, 0, 0);
    trial_pass(copy, (struct trial){.form = FORM_ALLTOALL, .count = 1, .dtype = VB_I32});
    CHECK_EQ(counters_of(copy).links, size - 1);

    void *memory;
    MUST(vb_alloc(copy, 1 << 20, &memory));
    MUST(vb_finalize(copy));
    CHECK_EQ(counters_of(comm).pool_bytes_in_use, 1 << 20);
    MUST(vb_free(comm, memory));
}

/* A rank may use a new group before its peer has made it, and drop one that its peer still uses. */
JOB(subgroups, come_and_go_without_growth, .ranks = 3, .networks = ON_EACH)
{
    size_t scratch = 0;
    for (int round = 0; round < 200; round++) {
        vb_comm *subgroup = split(comm, rank == round % 4, round % 2 ? rank : -rank);
        trial_pass(subgroup, (struct trial){.seed = round,
                                            .form = round % 3 ? FORM_BROADCAST : FORM_ALLREDUCE,
                                            .count = round % 5 ? 5 : 50000,
                                            .dtype = VB_I32});
        MUST(vb_finalize(subgroup));
        if (round == 100)
            scratch = counters_of(comm).scratch_bytes;
    }
    CHECK_EQ(counters_of(comm).scratch_bytes, scratch);
}

JOB(subgroups, outlive_their_parent, .ranks = 4, .networks = ON_EACH, .joins_itself = true)
{
    comm = job_join();
    vb_comm *pair = split(comm, rank / 2, 0);
    MUST(vb_finalize(comm));
    sweep_run(pair, (struct sweep){.trials = 19, .max_bytes = 64 << 10});
    MUST(vb_finalize(pair));
}

JOB(subgroups, a_failure_in_one_ends_all, .ranks = 4, .networks = ON_EACH, .ends_in_failure = true)
{
    vb_comm *pair = split(comm, rank / 2, 0);
    int32_t data[200] = {0};
    job_meet();
    if (rank < 2)
        MUST_FAIL(VB_ERR_MISMATCH,
                  vb_allreduce(pair, data, data, rank ? 200 : 100, VB_I32, VB_SUM, NULL, NULL),
                  "100", "200");
    else
        MUST_FAIL(VB_ERR_MISMATCH, vb_recv(pair, data, 1, VB_I32, VB_ANY_SOURCE, 0, NULL, NULL),
                  "100", "200");
    MUST_GIVE(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL));
    vb_finalize(pair);
}

/* Channels that only one side opened, credits that come late, and messages that nobody receives. */
JOB(subgroups, leave_nothing_behind, .ranks = 3, .networks = ON_EACH)
{
    static char data[1024];
    for (int round = 0; round < 300; round++) {
        vb_comm *subgroup = split(comm, 0, 0);
        for (int i = 0; i < 64; i++) {
            if (rank == 0)
                MUST(vb_recv(subgroup, data, 1, VB_U8, VB_ANY_SOURCE, 0, NULL, NULL));
            if (rank == 1)
                MUST(vb_send(subgroup, data, 1, VB_U8, 0, 0, NULL, NULL));
            if (rank == 1)
                MUST(vb_send(subgroup, data, sizeof data, VB_U8, 2, 0, NULL, NULL));
        }
        MUST(vb_finalize(subgroup));
    }
    CHECK(counters_of(comm).scratch_bytes <= 6 << 20);
}

JOB(subgroups, are_finalized_without_waiting_for_a_stopped_rank, .ranks = 2)
{
    vb_comm *subgroups[300];
    for (int i = 0; i < 300; i++)
        subgroups[i] = split(comm, 0, 0);
    job_meet();
    if (rank == 0)
        job_signal(1, SIGSTOP);
    for (int i = 0; i < 300; i++)
        MUST(vb_finalize(subgroups[i]));
    if (rank == 0)
        job_signal(1, SIGCONT);
    sweep_run(comm, (struct sweep){.trials = 20, .max_bytes = 100000});
}

/* Nothing but the allreduce holds the ranks together, so one is often a subgroup ahead. */
JOB(subgroups, may_use_a_tag_again_once_it_is_finalized, .ranks = 3, .networks = ON_EACH)
{
    static const int ranks[] = {2, 0, 1};
    for (int round = 0; round < 300; round++) {
        vb_comm *subgroup, *twin;
        MUST(vb_subgroup(comm, ranks, size, 5, &subgroup));
        MUST_FAIL(VB_ERR_INVALID, vb_subgroup(comm, ranks, size, 5, &twin), "this tag already");
        trial_pass(subgroup, (struct trial){.seed = round,
                                            .form = round % 3 ? FORM_ALLREDUCE : FORM_SEND_RECV,
                                            .count = round % 7 ? 3 : 30000,
                                            .dtype = VB_I32,
                                            .root = 1});
        MUST(vb_finalize(subgroup));
    }
}

JOB(subgroups, may_stay_open_when_the_world_is_finalized, .ranks = 4, .networks = ON_EACH,
    .joins_itself = true)
{
    comm = job_join();
    vb_comm *row = split(comm, rank / 2, 0);
    for (int round = 0; round < (rank < 2 ? 1 : 10); round++) {
        sleep_ms(rank < 2 ? 0 : 20);
        trial_pass(row, (struct trial){.form = FORM_ALLREDUCE, .count = 9, .dtype = VB_I32});
    }
    MUST(vb_finalize(comm));
    exit(0);
}

JOB(subgroups, live_by_the_thousand_each_with_a_pending_receive, .ranks = 2, .networks = ON_EACH)
{
    enum { COUNT = 1000 };
    static vb_comm *subgroups[COUNT];
    static vb_work *works[COUNT];
    static int32_t values[COUNT];
    for (int i = 0; i < COUNT; i++) {
        MUST(vb_subgroup(comm, (int[]){0, 1}, 2, i, &subgroups[i]));
        MUST(vb_recv(subgroups[i], &values[i], 1, VB_I32, !rank, 0, NULL, &works[i]));
    }
    trial_pass(comm, (struct trial){.form = FORM_ALLREDUCE, .count = 1, .dtype = VB_I32});
    for (int32_t i = COUNT - 1; i >= 0; i--)
        MUST(vb_send(subgroups[i], &i, 1, VB_I32, !rank, 0, NULL, NULL));
    for (int i = 0; i < COUNT; i++) {
        MUST(vb_wait(works[i]));
        CHECK_EQ(values[i], i);
        MUST(vb_finalize(subgroups[i]));
    }
}
