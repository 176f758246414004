/* Elastic jobs that meet through etcd. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/elastic/team.h"
#include "tests/etcd/server.h"

TestSuite(elastic, .fini = server_stop);

/* Ranks get no VERBENA_* from the test's environment, so these take a detour. */
static void start_server(bool tls)
{
    struct address address = server_start(tls);
    setenv("TEST_ENDPOINT", address_text(&address).text, 1);
    if (tls) {
        setenv("TEST_ETCD_CACERT", server_file("ca.crt"), 1);
        setenv("TEST_ETCD_CERT", server_file("client.crt"), 1);
        setenv("TEST_ETCD_KEY", server_file("client.key"), 1);
    }
}

static void start_plain(void)
{
    start_server(false);
}

static void start_with_tls(void)
{
    start_server(true);
}

static void use_etcd(int rank, int size)
{
    static const char *const detours[][2] = {{"VERBENA_RDZV_ENDPOINT", "TEST_ENDPOINT"},
                                             {"VERBENA_ETCD_CACERT", "TEST_ETCD_CACERT"},
                                             {"VERBENA_ETCD_CERT", "TEST_ETCD_CERT"},
                                             {"VERBENA_ETCD_KEY", "TEST_ETCD_KEY"}};
    for (size_t i = 0; i < COUNT_OF(detours); i++) {
        const char *value = getenv(detours[i][1]);
        if (value)
            setenv(detours[i][0], value, 1);
    }
    unsetenv("WORLD_SIZE"); /* which counts the processes that come later, too */
}

#define ETCD_JOB(name, start, more, ...)                                                           \
    static void name(vb_comm *comm, int rank, int size);                                           \
    Test(elastic, name, .init = (start))                                                           \
    {                                                                                              \
        static const struct job job = {.main = (name),                                             \
                                       .before_init = use_etcd,                                    \
                                       .joins_itself = true,                                       \
                                       .settings =                                                 \
                                           "VERBENA_RDZV_BACKEND=etcd VERBENA_JOB_ID=job " more,   \
                                       __VA_ARGS__};                                               \
        job_run(&job);                                                                             \
    }                                                                                              \
    static void name(vb_comm *comm, int rank, int size)

ETCD_JOB(
    forms_and_takes_in_a_joiner, start_with_tls,
    "VERBENA_MIN_REPLICAS=2 VERBENA_MAX_REPLICAS=3 VERBENA_LAST_CALL_MS=1 VERBENA_TOKEN=secret",
    .ranks = 3)
{
    stage_await(rank == 2);
    comm = team_join();
    if (rank < 2) {
        team_check(comm, rank, 3);
        stage_reach(1);
        team_admit(comm, 1);
    }
    CHECK_EQ(vb_restarts(comm), 0);
    CHECK_EQ(vb_generation(comm), 1);
    team_check(comm, rank, 7);
    MUST(vb_finalize(comm));
}

/* The survivors have seen nobody die, and are only half. They wait for the leases to run out. */
ETCD_JOB(of_two_equal_hosts_survives_the_loss_of_rank_0s, start_plain,
         "VERBENA_MIN_REPLICAS=2 VERBENA_MAX_REPLICAS=4 VERBENA_LAST_CALL_MS=600000 "
         "VERBENA_HEARTBEAT_TIMEOUT_MS=6000",
         .ranks = 5, .networks = ON_SHM_AND_TCP, .hosts = "aabba")
{
    stage_await(rank == 4);
    comm = team_join();
    if (rank < 4)
        team_check(comm, rank, 15);
    if (rank < 2)
        job_signal(rank, SIGKILL);
    if (rank < 4) {
        do {
            CHECK_EQ(team_run_until_failure(comm), VB_ERR_PEER);
            MUST(vb_reform(comm));
        } while (vb_size(comm) > 2);
        team_check(comm, rank, 12);
        /* The rendezvous server may have gone with that host, too. */
        stage_reach(1);
        team_admit(comm, 1);
    }
    team_check(comm, rank, 28);
    MUST(vb_finalize(comm));
}

/* The first round is killed in its second generation, and leaves all its keys. The second ends
 * well, and leaves some for the third. A short heartbeat timeout makes the leases short. */
ETCD_JOB(restarts_with_one_fresh_generation_despite_old_keys, start_plain,
         "VERBENA_MIN_REPLICAS=2 VERBENA_MAX_REPLICAS=2 "
         "0:VERBENA_HEARTBEAT_TIMEOUT_MS=3999 1:VERBENA_HEARTBEAT_TIMEOUT_MS=3999",
         .ranks = 4)
{
    stage_await(rank / 2);
    for (int round = 0; round < 2; round++) {
        comm = team_join();
        CHECK(vb_generation(comm) == 0 && vb_restarts(comm) == 0 && vb_lost_count(comm) == 0);
        team_check(comm, rank, rank < 2 ? 3 : 12);
        if (rank >= 2) {
            MUST(vb_finalize(comm));
            continue;
        }
        MUST(vb_reform(comm));
        team_check(comm, rank, 3);
        if (rank == 0) {
            job_signal(1, SIGKILL);
            stage_reach(1);
            job_signal(0, SIGKILL);
        }
        stage_await(2);
    }
}

/* To etcd, a group that is stopped for longer than its lease looks like one that crashed. */
ETCD_JOB(that_wakes_after_its_lease_does_not_run_beside_its_successor, start_plain,
         "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=2 VERBENA_LAST_CALL_MS=1 "
         "VERBENA_HEARTBEAT_TIMEOUT_MS=5000",
         .ranks = 2)
{
    if (rank == 0) {
        comm = team_join();
        stage_reach(1);
        stage_await(2);
        MUST_FAIL(VB_ERR_PEER, team_run_until_failure(comm), "has not reached etcd");
        MUST_FAIL(VB_ERR_EVICTED, vb_reform(comm), "started afresh");
        stage_reach(3);
    } else {
        stage_await(1);
        job_signal(0, SIGSTOP);
        comm = team_join();
        stage_reach(2);
        job_signal(0, SIGCONT);
        stage_await(3);
        team_check(comm, rank, 2);
    }
    MUST(vb_finalize(comm));
}

/* The control listener takes the range's only port. */
ETCD_JOB(says_that_no_port_is_left_for_the_rendezvous_server, start_plain,
         "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=1 VERBENA_JOIN_TIMEOUT_MS=3000", .ranks = 1)
{
    char range[32];
    snprintf(range, sizeof range, "%d-%d", job_port(), job_port());
    setenv("VERBENA_PORT_RANGE", range, 1);
    MUST_FAIL(VB_ERR_TIMEOUT, vb_init(NULL, &comm), "cannot start the rendezvous server: no port");
}
