/* Hosts unlike a developer's: containers, other users, few cores, and a profiler's signals. */
#include <errno.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "base/util.h"
#include "tests/awkward/scenario.h"
#include "tests/support/steady.h"

#define NOBODY 65534

static void pass_scenario(vb_comm *comm, int rank, int size)
{
    scenario_must_pass();
}

/* ---- A container ---- */

/* As container runtimes do, with an error and no signal. */
static void deny_calls(int rank, int size)
{
#define DENY(call)                                                                                 \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1),                                         \
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        DENY(process_vm_readv),
        DENY(process_vm_writev),
        DENY(pidfd_getfd),
        DENY(mbind),
        DENY(get_mempolicy),
        DENY(set_mempolicy),
        DENY(move_pages),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                &(struct sock_fprog){COUNT_OF(filter), filter}) == 0);
    CHECK(process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) < 0 && errno == EPERM);
}

JOB(container, denies_process_vm_readv_and_numa_calls, .ranks = 3, .before_init = deny_calls)
{
    job_meet();
    scenario_must_pass();
}

static void shrink_dev_shm(int rank, int size)
{
    CHECK_THAT(unshare(CLONE_NEWNS) == 0 &&
                   mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) == 0 &&
                   mount("none", "/dev/shm", "tmpfs", 0, "size=64m") == 0,
               "cannot mount a /dev/shm of this rank's own: %m");
}

static void broadcast_more_than_dev_shm(vb_comm *comm, int rank, int size)
{
    size_t bytes = 72 * MIB;
    uint8_t *buffer;
    MUST(vb_alloc(comm, bytes, (void **)&buffer));
    for (size_t i = 0; i < bytes; i += 4093)
        buffer[i] = rank ? 0 : i | 1;
    MUST(vb_broadcast(comm, buffer, bytes, VB_U8, 0, NULL, NULL));
    for (size_t i = 0; i < bytes; i += 4093)
        CHECK_EQ(buffer[i], (uint8_t)(i | 1));
}

Test(container, has_a_dev_shm_of_64_mb)
{
    static const struct job job = {broadcast_more_than_dev_shm, .ranks = 2,
                                   .before_init = shrink_dev_shm};
    if (unshare(CLONE_NEWNS))
        cr_skip_test("this user may not make a mount namespace");
    job_run(&job);
}

/* ---- Users ---- */

/* A process that was root also loses its peers' access to its /proc. */
static void become_nobody(int rank, int size)
{
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}) == 0);
    if (geteuid() != 0)
        return;
    CHECK(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0); /* which setuid clears */
}

JOB(user, is_not_root_and_may_lock_no_memory, .ranks = 3, .networks = ON_EACH,
    .before_init = become_nobody)
{
    job_meet();
    scenario_must_pass();
}

static void make_rank_1_nobody(int rank, int size)
{
    if (rank == 1)
        become_nobody(rank, size);
}

Test(user, differs_between_ranks_of_a_host)
{
    static const struct job job = {pass_scenario, .ranks = 3, .joins_itself = true,
                                   .before_init = make_rank_1_nobody};
    if (geteuid() != 0)
        cr_skip_test("only root can start ranks as two users");
    job_run(&job);
}

/* ---- Few cores ---- */

static void keep_last_cpus(int count)
{
    cpu_set_t cpus;
    CHECK(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    for (int cpu = 0; CPU_COUNT(&cpus) > count; cpu++)
        CPU_CLR(cpu, &cpus);
    CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
}

static void keep_one_cpu(int rank, int size)
{
    keep_last_cpus(1);
}

static void keep_two_cpus(int rank, int size)
{
    keep_last_cpus(2);
}

JOB_OF(cores, one_for_three_ranks, pass_scenario, .ranks = 3, .networks = ON_SHM_AND_TCP,
       .joins_itself = true, .before_init = keep_one_cpu)

/* A rank that spun as it waited would burn a time slice, of milliseconds, in each round. */
JOB(cores, two_for_eight_ranks, .ranks = 8, .before_init = keep_two_cpus)
{
    enum { ROUNDS = 100 };
    MUST(vb_barrier(comm, NULL, NULL));
    clock_t start = clock();
    for (int round = 0; round < ROUNDS; round++) {
        int32_t value = rank + round;
        MUST(vb_allreduce(comm, &value, &value, 1, VB_I32, VB_SUM, NULL, NULL));
        CHECK_EQ(value, 28 + 8 * round);
    }
    long each_us = (clock() - start) / ROUNDS;
    CHECK_THAT(each_us < 2000, "a round took %ld microseconds of this rank's CPU time", each_us);

    /* Rank 0 stays away until each of the others has gone to sleep. */
    uint64_t sleeps = counters_of(comm).sleeps;
    vb_work *work = NULL;
    if (rank != 0)
        MUST(vb_barrier(comm, NULL, &work));
    while (work && counters_of(comm).sleeps == sleeps)
        MUST_GIVE(VB_PENDING, vb_wait_for(work, 10));
    job_meet();
    MUST(work ? vb_wait(work) : vb_barrier(comm, NULL, NULL));
}

/* ---- Signals ---- */

static atomic_int interruptions;

static void count_interruption(int signal)
{
    interruptions++;
}

/* The library's threads block signals, so all of these hit the thread that calls it. */
JOB(signals, interrupt_every_call, .ranks = 3, .networks = ON_EACH, .joins_itself = true)
{
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_interruption}, NULL) == 0);
    ualarm(200, 200);
    for (int round = 0; round < 3; round++) {
        /* Each rank in turn is late, so that the others are interrupted as they wait for it. */
        for (int before = interruptions; rank == round && interruptions < before + 20;)
            pause();
        scenario_must_pass();
    }
    ualarm(0, 0);
}
