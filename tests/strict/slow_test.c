/* A device that takes seconds for a command costs nobody its place in the job.
 *
 * The suite `slow` mostly sleeps, so tests/strict/run starts its tests side by side. Within a test,
 * several ranks stall at once, each in its own way. One never does, and would notice their silence.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/strict/strict.h"
#include "tests/support/trial.h"

#define IMPATIENT "VERBENA_HEARTBEAT_TIMEOUT_MS=2000"
#define LONG_MS 10000
#define USER_BYTES (2 * MIB)

static void plug(int rank)
{
    struct profile profile = {.lid = 1 + rank, .max_inline = 256};
    snprintf(profile.gids[0].address, sizeof profile.gids[0].address, "fe80::%d", 1 + rank);
    strict_plug(rank, &profile);
    job_meet(); /* loading a rank keeps an emulated guest busy for longer than the timeout */
}

static vb_comm *join(int rank)
{
    plug(rank);
    return job_join();
}

static void delay_once(unsigned commands, size_t bytes_min)
{
    strict_delay((struct delay){commands, LONG_MS, 1, bytes_min});
}

/* It links every pair, and moves large messages over each link. */
static void exchange(vb_comm *comm)
{
    trial_pass(comm, (struct trial){.seed = vb_generation(comm),
                                    .form = FORM_ALLTOALL,
                                    .algo = VB_ALGO_DIRECT,
                                    .count = 9000,
                                    .dtype = VB_U8});
}

static void leave_with_all(vb_comm *comm, int size, int generation)
{
    exchange(comm);
    CHECK_EQ(vb_size(comm), size);
    CHECK_EQ(vb_generation(comm), generation);
    strict_leave(comm);
}

JOB(slow, preallocation_growth_and_vb_register, .ranks = 4, ON_STRICT,
    .settings = IMPATIENT " 0:VERBENA_POOL_PREALLOCATE=1 0:VERBENA_POOL_LIMIT=2M")
{
    plug(rank);
    if (rank == 0)
        delay_once(SLOW_REGISTRATION, USER_BYTES);
    comm = job_join();
    void *memory = NULL;
    if (rank == 1) {
        delay_once(SLOW_REGISTRATION, USER_BYTES);
        MUST(vb_alloc(comm, USER_BYTES, &memory));
        MUST(vb_free(comm, memory));
    } else if (rank == 2) {
        delay_once(SLOW_REGISTRATION, USER_BYTES);
        memory = calloc(1, USER_BYTES);
        MUST(vb_register(comm, memory, USER_BYTES));
        MUST(vb_deregister(comm, memory));
        free(memory);
    }
    CHECK_EQ(strict_delays_ended(), rank < 3);
    leave_with_all(comm, size, 0);
}

/* Rank 0 registers the new generation's scratch, for shared memory. Rank 2 destroys its old queue
 * pairs. */
JOB(slow, registration_and_destruction_in_reform, .ranks = 3, .hosts = "aab",
    .networks = ON_SHM_AND_VERBS, .joins_itself = true, .settings = IMPATIENT)
{
    comm = join(rank);
    exchange(comm);
    job_meet();
    if (rank != 1)
        delay_once(rank == 0 ? SLOW_REGISTRATION : SLOW_DESTROY_QP, 0);
    job_meet();
    MUST(vb_reform(comm));
    CHECK_EQ(strict_delays_ended(), rank != 1);
    leave_with_all(comm, size, 1);
}

static void receive_rank(vb_comm *comm, int peer)
{
    int theirs = -1;
    MUST(vb_recv(comm, &theirs, 1, VB_I32, peer, 0, NULL, NULL));
    CHECK_EQ(theirs, peer);
}

static void swap(vb_comm *comm, int peer)
{
    MUST(vb_send(comm, &(int){vb_rank(comm)}, 1, VB_I32, peer, 0, NULL, NULL));
    receive_rank(comm, peer);
}

static void await_delay(void)
{
    while (!strict_delays_begun())
        sleep_ms(10);
}

/* Ranks 0 to 2 stall while they make their links to FAR: rank 1 as the callee, and the others as
 * callers. Meanwhile they still use their links to NEAR. */
JOB(slow, commands_that_make_a_link, .ranks = 5, ON_STRICT, .settings = IMPATIENT)
{
    enum { NEAR = 3, FAR };
    static const enum slow_command commands[] = {SLOW_CREATE_QP, SLOW_MODIFY_QP, SLOW_REGISTRATION};
    comm = join(rank);
    for (int peer = 0; rank == NEAR && peer < NEAR; peer++)
        swap(comm, peer);
    if (rank < NEAR) {
        swap(comm, NEAR);
        delay_once(commands[rank], 0);
    }
    job_meet();

    vb_work *send = NULL;
    if (rank == 0 || rank == 2 || rank == FAR)
        MUST(vb_send(comm, &rank, 1, VB_I32, rank == FAR ? 1 : FAR, 0, NULL, &send));
    for (int peer = 0; rank == NEAR && peer < NEAR; peer++)
        swap(comm, peer);
    if (rank < NEAR) {
        await_delay();
        swap(comm, NEAR);
        CHECK_EQ(strict_delays_ended(), 0);
    }

    if (rank == FAR) {
        receive_rank(comm, 0);
        receive_rank(comm, 2);
    } else if (rank == 1) {
        receive_rank(comm, FAR);
    }
    if (send)
        MUST(vb_wait(send));
    leave_with_all(comm, size, 0);
    CHECK_EQ(strict_delays_ended(), rank < NEAR);
}

/* Rank 1 stalls while it makes a link to rank 2, which is on another host. */
JOB(slow, a_command_stalls_no_new_channel_and_blames_no_peer, .ranks = 3, .hosts = "aab",
    .networks = ON_SHM_AND_VERBS, .joins_itself = true, .settings = IMPATIENT)
{
    comm = join(rank);
    if (rank < 2)
        swap(comm, !rank);
    vb_work *send = NULL;
    if (rank == 1) {
        delay_once(SLOW_CREATE_QP, 0);
        MUST(vb_send(comm, &rank, 1, VB_I32, 2, 0, NULL, &send));
        await_delay();
    }
    job_meet();

    if (rank < 2) {
        vb_comm *pair;
        MUST(vb_subgroup(comm, (int[]){0, 1}, 2, 0, &pair));
        if (rank == 0)
            sleep_ms(200); /* so that rank 1 opens its channel first, and sleeps */
        MUST(vb_barrier(pair, NULL, NULL));
        CHECK_EQ(strict_delays_ended(), 0);
        MUST(vb_finalize(pair));
    }
    job_meet();
    if (rank == 1) {
        vb_opts opts = VB_OPTS_INIT;
        opts.timeout_ms = 500;
        MUST_GIVE(VB_ERR_TIMEOUT, vb_barrier(comm, &opts, NULL));
        CHECK_THAT(strstr(vb_last_error(), "this rank's RDMA device"), "%s", vb_last_error());
        MUST(vb_wait(send));
    }
    job_meet();
    MUST(vb_reform(comm));
    leave_with_all(comm, size, 1);
}

/* The strict device would notice if the link were destroyed under the command. */
JOB(commands, in_flight_hold_up_the_end_of_a_generation, .ranks = 2, ON_STRICT)
{
    comm = join(rank);
    job_meet();
    if (rank == 0) {
        vb_work *barrier;
        strict_delay((struct delay){SLOW_MODIFY_QP, 1000, 1});
        MUST(vb_barrier(comm, NULL, &barrier));
        await_delay();
        MUST(vb_abort(comm, "enough"));
        MUST_GIVE(VB_ERR_ABORTED, vb_wait(barrier));
        CHECK_EQ(strict_delays_ended(), 1);
    }
    job_meet();
    MUST(vb_reform(comm));
    leave_with_all(comm, size, 1);
}

JOB(commands, of_25_ms_on_8_ranks_lose_nobody, .ranks = 8, ON_STRICT, .settings = IMPATIENT)
{
    plug(rank);
    strict_delay((struct delay){SLOW_QUEUE_PAIRS, 25, UINT32_MAX});
    comm = job_join();
    exchange(comm);
    CHECK(strict_delays_ended() >= 4U * (size - 1));
    job_meet();
    MUST(vb_reform(comm));
    leave_with_all(comm, size, 1);
}
