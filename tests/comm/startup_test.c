/* Joining and leaving a job, and being a good guest in between. */
#include <netinet/in.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/steady.h"
#include "tests/support/sweep.h"

static void exercise(vb_comm *comm)
{
    sweep_run(comm, (struct sweep){.trials = 19, .max_bytes = 256 << 10});
}

static void forget_the_launcher(int rank, int size)
{
    unsetenv("RANK");
    unsetenv("WORLD_SIZE");
    unsetenv("MASTER_ADDR");
    unsetenv("MASTER_PORT");
}

JOB(startup, with_no_launcher_is_a_group_of_one, .ranks = 1, .before_init = forget_the_launcher)
{
    exercise(comm);
}

JOB(startup, with_half_a_launcher_is_an_error, .ranks = 1, .joins_itself = true,
    .before_init = forget_the_launcher)
{
    setenv("WORLD_SIZE", "2", 1);
    MUST_FAIL(VB_ERR_INVALID, vb_init(NULL, &comm), "RANK");
}

JOB(startup, describes_the_members, .ranks = 5, .networks = ON_SHM_AND_TCP, .hosts = "abaab")
{
    pid_t *pids = job_shared();
    pids[rank] = getpid();
    job_meet();
    CHECK_EQ(vb_generation(comm), 0);
    CHECK_EQ(vb_local_rank(comm), ((int[]){0, 0, 1, 2, 1})[rank]);
    CHECK_EQ(vb_local_size(comm), ((int[]){3, 2, 3, 3, 2})[rank]);
    vb_member members[5];
    for (int peer = 0; peer < size; peer++) {
        members[peer].size = sizeof(vb_member);
        MUST(vb_get_member(comm, peer, &members[peer]));
        CHECK_EQ(members[peer].pid, pids[peer]);
        CHECK(*members[peer].host);
        for (int other = 0; other < peer; other++)
            CHECK(members[other].id != members[peer].id);
    }
}

JOB(startup, a_config_overrides_the_environment, .ranks = 2, .joins_itself = true)
{
    vb_config *config;
    MUST(vb_config_create(&config));
    MUST(vb_config_set(config, "RANK", rank ? "0" : "1"));
    MUST(vb_config_set(config, "VERBENA_TRANSPORT", "tcp"));
    MUST(vb_init(config, &comm));
    vb_config_destroy(config);
    CHECK_EQ(vb_rank(comm), !rank);
    exercise(comm);
    CHECK(counters_of(comm).tcp_bytes > 0 && counters_of(comm).shm_bytes == 0);
    MUST(vb_finalize(comm));
}

static void delay_rank_0(int rank, int size)
{
    if (rank == 0)
        sleep_ms(300);
}

JOB(startup, waits_for_rank_0, .ranks = 3, .before_init = delay_rank_0)
{
    exercise(comm);
}

JOB(startup, names_a_rank_that_never_comes, .ranks = 3, .joins_itself = true,
    .settings = "0:VERBENA_JOIN_TIMEOUT_MS=3000")
{
    job_meet();
    if (rank != 2)
        MUST_FAIL(VB_ERR_TIMEOUT, vb_init(NULL, &comm), "rank 2");
}

JOB(startup, repeats_on_one_port, .ranks = 3, .networks = ON_EACH, .joins_itself = true)
{
    for (int round = 0; round < 6; round++) {
        comm = job_join();
        if (round % 2)
            exercise(comm);
        MUST(vb_finalize(comm));
        job_check_nothing_left();
    }
}

JOB(startup, repeats_after_a_failure, .ranks = 3, .networks = ON_EACH, .joins_itself = true)
{
    comm = job_join();
    job_meet();
    if (rank == 1)
        MUST(vb_abort(comm, NULL));
    MUST_GIVE(VB_ERR_ABORTED, vb_barrier(comm, NULL, NULL));
    vb_finalize(comm);
    comm = job_join();
    exercise(comm);
    MUST(vb_finalize(comm));
}

JOB(startup, two_jobs_live_in_one_process, .ranks = 2, .networks = ON_EACH)
{
    vb_comm *second = job_join();
    exercise(second);
    exercise(comm);
    MUST(vb_finalize(second));
    exercise(comm);
}

/* ---- Introductions by the application ---- */

static int allgather_by_hand(void *context, const void *mine, void *all, size_t bytes)
{
    const int *rank_and_size = context;
    memcpy((char *)job_shared() + rank_and_size[0] * bytes, mine, bytes);
    job_meet();
    memcpy(all, job_shared(), rank_and_size[1] * bytes);
    job_meet();
    return 0;
}

static int refuse_allgather(void *context, const void *mine, void *all, size_t bytes)
{
    return -1;
}

struct store {
    atomic_int count;
    struct entry {
        atomic_bool ready;
        char key[256], value[20000];
        size_t bytes;
    } entries[32];
};

static int store_set(void *context, const char *key, const void *value, size_t bytes)
{
    struct store *store = context;
    int index = store->count++;
    CHECK(index < 32 && bytes <= sizeof store->entries->value);
    struct entry *entry = &store->entries[index];
    snprintf(entry->key, sizeof entry->key, "%s", key);
    memcpy(entry->value, value, entry->bytes = bytes);
    entry->ready = true;
    return 0;
}

static int store_get(void *context, const char *key, void *value, size_t capacity, size_t *bytes,
                     int64_t timeout_ms)
{
    struct store *store = context;
    for (int64_t start = now_ms(); now_ms() - start <= timeout_ms; sleep_ms(1)) {
        for (struct entry *entry = store->entries; entry < store->entries + 32; entry++) {
            if (entry->ready && strcmp(entry->key, key) == 0) {
                memcpy(value, entry->value, entry->bytes < capacity ? entry->bytes : capacity);
                *bytes = entry->bytes;
                return 0;
            }
        }
    }
    return -1;
}

/* No endpoint tells these ranks that they are on one machine, so the interface must. */
#define INTRODUCED(name, ...)                                                                      \
    JOB(introduced, name, .joins_itself = true, .before_init = forget_the_launcher,                \
        .settings = "VERBENA_SOCKET_IFNAME=lo", __VA_ARGS__)

static void join_and_exercise(vb_config *config, int rank, int size)
{
    vb_comm *comm;
    MUST(vb_init(config, &comm));
    CHECK(vb_rank(comm) == rank && vb_size(comm) == size);
    exercise(comm);
    MUST(vb_finalize(comm));
}

INTRODUCED(by_an_allgather, .ranks = 4, .networks = ON_EACH)
{
    vb_config *config;
    int rank_and_size[] = {rank, size};
    MUST(vb_config_create(&config));
    MUST(vb_config_use_allgather(config, rank, size, allgather_by_hand, rank_and_size));
    join_and_exercise(config, rank, size);
    vb_config_destroy(config);
}

/* As in an MPI that has buffered rank 0's block, and sends it only when that rank polls again. */
struct lazy_allgather {
    int rank_and_size[2];
    int calls;
    atomic_int *polls;
};

static void count_poll(void *polls)
{
    ++*(atomic_int *)polls;
}

static void await_poll(const atomic_int *polls)
{
    for (int before = *polls; *polls == before;)
        sleep_ms(1);
}

/* The first call has the lengths, and the second the rest. */
static int allgather_lazily(void *context, const void *mine, void *all, size_t bytes)
{
    struct lazy_allgather *lazy = context;
    allgather_by_hand(lazy->rank_and_size, mine, all, bytes);
    if (++lazy->calls == 2 && lazy->rank_and_size[0] == 1)
        await_poll(lazy->polls);
    return 0;
}

INTRODUCED(by_an_allgather_that_needs_polling, .ranks = 2)
{
    vb_config *config;
    struct lazy_allgather lazy = {{rank, size}, .polls = (atomic_int *)job_shared() + 4096};
    MUST(vb_config_create(&config));
    MUST(vb_config_use_allgather(config, rank, size, allgather_lazily, &lazy));
    if (rank == 0)
        MUST(vb_config_on_wait(config, count_poll, lazy.polls));
    MUST(vb_init(config, &comm));
    CHECK_EQ(lazy.calls, 2);
    if (rank == 1)
        await_poll(lazy.polls);
    MUST(vb_finalize(comm));
    vb_config_destroy(config);
}

INTRODUCED(by_a_store_twice, .ranks = 4, .networks = ON_EACH)
{
    vb_config *config;
    MUST(vb_config_create(&config));
    MUST(vb_config_use_store(config, rank, size, store_set, store_get, job_shared()));
    for (int round = 0; round < 2; round++) {
        MUST(vb_config_set(config, "VERBENA_JOB_ID", round ? "second" : "first"));
        join_and_exercise(config, rank, size);
    }
    vb_config_destroy(config);
}

INTRODUCED(by_an_allgather_that_fails, .ranks = 2)
{
    vb_config *config;
    MUST(vb_config_create(&config));
    MUST(vb_config_use_allgather(config, rank, size, refuse_allgather, NULL));
    CHECK(vb_init(config, &comm) != VB_OK);
    CHECK_SAYS(vb_last_error(), "allgather");
    vb_config_destroy(config);
}

/* ---- Too few ports ---- */

/* One rank's range has only the job's port. If a rendezvous server takes that, the rank cannot
 * listen for links. Otherwise it can, and then cannot open its control listener. */
static void fail_for_want_of_ports(vb_config *config, int rank, int lacking)
{
    char range[32], culprit[32];
    snprintf(range, sizeof range, "%d-%d", job_port(), job_port());
    snprintf(culprit, sizeof culprit, "rank %d (on ", lacking);
    if (rank == lacking)
        MUST(vb_config_set(config, "VERBENA_PORT_RANGE", range));
    vb_comm *comm;
    MUST_FAIL(rank == lacking ? VB_ERR_SYSTEM : VB_ERR_PEER, vb_init(config, &comm),
              "widen VERBENA_PORT_RANGE");
    if (rank != lacking)
        CHECK_SAYS(vb_last_error(), culprit);
    vb_config_destroy(config);
    job_check_nothing_left();
    job_meet();
}

JOB(startup, all_hear_that_a_rank_has_too_few_ports, .ranks = 3, .joins_itself = true)
{
    for (int lacking = 0; lacking < 2; lacking++) {
        vb_config *config;
        MUST(vb_config_create(&config));
        fail_for_want_of_ports(config, rank, lacking);
    }
}

INTRODUCED(and_all_hear_that_a_rank_has_too_few_ports, .ranks = 3)
{
    vb_config *config;
    int rank_and_size[] = {rank, size};
    MUST(vb_config_create(&config));
    MUST(vb_config_use_store(config, rank, size, store_set, store_get, job_shared()));
    fail_for_want_of_ports(config, rank, 1);
    MUST(vb_config_create(&config));
    MUST(vb_config_use_allgather(config, rank, size, allgather_by_hand, rank_and_size));
    fail_for_want_of_ports(config, rank, 2);
}

/* ---- Strangers on the job's own listening sockets ---- */

#define STRANGERS_MAX 64

struct strangers {
    int fds[STRANGERS_MAX], count;
};

/* Silence, text, a frame of junk, one that never ends, one too long, and a client that hangs up. */
static void visit(struct strangers *strangers, const void *address, socklen_t length)
{
    static const struct {
        const char *bytes;
        size_t length;
    } greetings[] = {{"", 0},
                     {"GET / HTTP/1.1\r\n\r\n", 18},
                     {"VBN\1\0\0\0\4\377\377\377\377", 12},
                     {"VBN\1\0\0\1\0half", 12},
                     {"VBN\1\377\377\377\377", 8},
                     {"V", 1}};
    for (int i = 0; i < 6; i++) {
        int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
        CHECK(connect(fd, address, length) == 0);
        CHECK_EQ(send(fd, greetings[i].bytes, greetings[i].length, MSG_NOSIGNAL),
                 greetings[i].length);
        CHECK(strangers->count < STRANGERS_MAX);
        if (i == 5)
            close(fd);
        else
            strangers->fds[strangers->count++] = fd;
    }
}

static void leave(struct strangers *strangers)
{
    while (strangers->count)
        close(strangers->fds[--strangers->count]);
}

/* A rank visits the sockets on which it listens itself, before its links are made. */
JOB(strangers, do_not_disturb_a_running_job, .ranks = 3, .networks = ON_EACH | ON_TCP6,
    .joins_itself = true)
{
    comm = job_join();
    job_meet();
    struct strangers strangers = {0};
    for (int fd = 0; fd < 256; fd++) {
        int listens = 0;
        struct sockaddr_storage address;
        socklen_t length = sizeof address;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        if (listens && getsockname(fd, (struct sockaddr *)&address, &length) == 0)
            visit(&strangers, &address, length);
    }
    CHECK(strangers.count > 0);
    job_meet();
    exercise(comm);
    MUST(vb_finalize(comm));
    leave(&strangers);
}

JOB(strangers, do_not_disturb_the_store, .ranks = 3, .joins_itself = true)
{
    struct strangers strangers = {0};
    struct sockaddr_in store = {AF_INET, htons(job_port()), {htonl(INADDR_LOOPBACK)}};
    for (bool listens = rank != 2; !listens; sleep_ms(5)) {
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        listens = connect(fd, (struct sockaddr *)&store, sizeof store) == 0;
        close(fd);
    }
    if (rank == 2)
        visit(&strangers, &store, sizeof store);
    comm = job_join();
    exercise(comm);
    MUST(vb_finalize(comm));
    leave(&strangers);
}

/* ---- A good guest ---- */

static void try_calls_in_child(vb_comm *comm, vb_work *work, int32_t *shared)
{
    void *memory;
    MUST_FAIL(VB_ERR_INVALID, vb_allreduce(comm, shared, shared, 1, VB_I32, VB_SUM, NULL, NULL),
              "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_send(comm, shared, 1, VB_I32, 0, 0, NULL, NULL), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_alloc(comm, 1, &memory), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_free(comm, shared), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_split(comm, 0, 0, &(vb_comm *){NULL}), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_abort(comm, NULL), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_test(work), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_wait(work), "fork");
    MUST_FAIL(VB_ERR_INVALID, vb_finalize(comm), "fork");
    *shared = 42;
}

JOB(guest, a_forked_child_shares_the_pool_and_its_calls_fail, .ranks = 2, .networks = ON_EACH)
{
    void *shared;
    int32_t value;
    vb_work *work;
    exercise(comm);
    MUST(vb_alloc(comm, sizeof(int32_t), &shared));
    MUST(vb_recv(comm, &value, 1, VB_I32, !rank, 0, NULL, &work));
    job_meet();
    pid_t child = fork();
    if (child == 0) {
        try_calls_in_child(comm, work, shared);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    job_meet();

    MUST(vb_send(comm, shared, 1, VB_I32, !rank, 0, NULL, NULL));
    MUST(vb_wait(work));
    CHECK_EQ(value, 42);
    exercise(comm);
}

static void ignore(int signal)
{
}

JOB(guest, installs_no_handler_and_bears_interruptions, .ranks = 2, .networks = ON_EACH,
    .joins_itself = true)
{
    struct sigaction before[32], after;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    for (int signal = 1; signal < 32; signal++)
        sigaction(signal, NULL, &before[signal]);
    ualarm(500, 500);
    comm = job_join();
    exercise(comm);
    for (int signal = 1; signal < 32; signal++)
        CHECK(sigaction(signal, NULL, &after) == 0 &&
              after.sa_handler == before[signal].sa_handler);
    MUST(vb_finalize(comm));
    ualarm(0, 0);
}

static int64_t cpu_ms(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000 +
           (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1000;
}

JOB(guest, a_waiting_rank_sleeps, .ranks = 3, .networks = ON_SHM_AND_TCP)
{
    MUST(vb_barrier(comm, NULL, NULL));
    int64_t start = cpu_ms();
    uint64_t sleeps = counters_of(comm).sleeps;
    vb_work *work = NULL;
    job_meet();
    if (rank == 0)
        sleep_ms(600);
    MUST(vb_barrier(comm, NULL, rank == 2 ? &work : NULL));
    if (work) {
        sleep_ms(600);
        MUST(vb_wait(work));
    }
    CHECK(cpu_ms() - start < 150);
    CHECK(rank != 1 || counters_of(comm).sleeps > sleeps);
}

JOB(startup, one_rank_that_cannot_start_is_named_on_all, .ranks = 6, .joins_itself = true,
    .settings = "1:VERBENA_PROGRESS_CPU=8000")
{
    MUST_FAIL(VB_ERR_INVALID, vb_init(NULL, &comm), "rank 1", "VERBENA_PROGRESS_CPU");
}

JOB(startup, a_rank_without_the_device_that_it_needs_tells_the_others, .ranks = 3,
    .joins_itself = true, .settings = "2:VERBENA_TRANSPORT=verbs 2:VERBENA_IB_HCA==none")
{
    vb_status status = vb_init(NULL, &comm);
    CHECK_SAYS(vb_last_error(), "VERBENA_TRANSPORT asks for verbs",
               rank == 2 ? "vb_init" : "rank 2");
    CHECK(rank == 2 ? status != VB_OK : status == VB_ERR_PEER);
}
