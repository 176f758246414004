/* Control connections that are reset, between live processes and by a death. */
#include <pthread.h>
#include <sys/socket.h>

#include "session/session.h"
#include "tests/elastic/team.h"

#define RESETS 40
#define LONG_MS 600000

struct saboteur {
    struct control_plane *plane;
    atomic_int resets;
};

/* The kernel sends a reset, and fails this end too. */
static int reset(const struct control_channel *channel)
{
    return channel->connection && channel->connection->heard != channel->heard &&
           connect(channel->connection->watch.fd, &(struct sockaddr){AF_UNSPEC},
                   sizeof(struct sockaddr)) == 0;
}

static void *keep_resetting(void *argument)
{
    struct saboteur *saboteur = argument;
    const struct control *control = &saboteur->plane->control;
    for (int turn = 0; saboteur->resets < RESETS; turn++) {
        lock_acquire(&saboteur->plane->lock);
        const struct rank_connection *ranks = control->coordinator.ranks;
        saboteur->resets +=
            reset(ranks ? &ranks[turn % control->roster->size].channel : &control->channel);
        lock_release(&saboteur->plane->lock);
        sleep_ms(2);
    }
    return NULL;
}

/* A lost addition or answer would hang, and a doubled one would show in the sum. */
static void add_under_resets(vb_comm *comm, int rank, int size)
{
    struct saboteur saboteur = {&comm->session->control_plane};
    pthread_t thread;
    int64_t additions = 0, sum;
    CHECK(pthread_create(&thread, NULL, keep_resetting, &saboteur) == 0);
    for (; saboteur.resets < RESETS; additions++)
        MUST(vb_kv_add(comm, "sum", 1, &sum));
    pthread_join(thread, NULL);
    MUST(vb_allreduce(comm, &additions, &additions, 1, VB_I64, VB_SUM, NULL, NULL));
    MUST(vb_kv_add(comm, "sum", 0, &sum));
    CHECK_EQ(sum, additions);
    CHECK_EQ(vb_generation(comm), 0);
}

JOB_OF(reset, costs_nothing, add_under_resets, .ranks = 3,
       .settings = "VERBENA_HEARTBEAT_TIMEOUT_MS=3000")
JOB_OF(reset, costs_nothing_with_a_token, add_under_resets, .ranks = 3,
       .settings = "VERBENA_HEARTBEAT_TIMEOUT_MS=3000 VERBENA_TOKEN=secret")

/* No heartbeat, link or liveness page shows this death before the test's deadline. */
static void die_with_a_reset(vb_comm *comm, int rank, int victim)
{
    struct control_plane *plane = &comm->session->control_plane;
    job_meet();
    if (rank == victim) {
        lock_acquire(&plane->lock);
        const struct control *control = &plane->control;
        const struct control_channel *channel =
            rank ? &control->channel : &control->coordinator.ranks[1].channel;
        CHECK(setsockopt(channel->connection->watch.fd, SOL_SOCKET, SO_LINGER,
                         &(struct linger){.l_onoff = 1}, sizeof(struct linger)) == 0);
        job_signal(rank, SIGKILL);
    }
    MUST_FAIL(VB_ERR_PEER, vb_kv_get(comm, "never", LONG_MS, NULL, NULL),
              victim ? "rank 1" : "rank 0", "it died");
}

#define APART                                                                                      \
    .ranks = 2, .networks = ON_TCP, .ends_in_failure = true, .deadline_s = 60,                     \
    .settings = "VERBENA_HEARTBEAT_TIMEOUT_MS=600000 0:VERBENA_HOST_ID=a 1:VERBENA_HOST_ID=b"

JOB(reset, does_not_hide_the_death_of_a_rank, APART)
{
    die_with_a_reset(comm, rank, 1);
}

JOB(reset, does_not_hide_the_death_of_rank_0, APART)
{
    die_with_a_reset(comm, rank, 0);
}
