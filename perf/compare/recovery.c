/* From the SIGKILL of each rank in turn to the survivors' next finished allreduce. scripts/recovery
 * and scripts/gpu-check run it on RANKS launchers, which replace the dead.
 *
 * usage: recovery RANKS ROUNDS GIB host|device
 * With GIB above 0, the victim has that much resident, and a child.
 */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "perf/compare/program.h"
#include "tools/command.h"
#include "tools/cuda/application.h"

enum { COUNT = 1024, FUSE_MS = 100, CHILD_SECONDS = 2 };

static vb_comm *comm;
static int ranks;
static void *on_device; /* the allreduce's buffer, unless it is NULL */

static void require(bool success, const char *complaint)
{
    if (!success)
        errx(EXIT_FAILURE, "%s", complaint);
}

static int64_t greatest(int64_t value)
{
    must(vb_allreduce(comm, &value, &value, 1, VB_I64, VB_MAX, NULL, NULL));
    return value;
}

static vb_status sum_ones(void)
{
    float values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = 1;
    void *buffer = on_device ?: values;
    if (on_device)
        must(cuda_copy(on_device, values, sizeof values));
    vb_status status = vb_allreduce(comm, buffer, buffer, COUNT, VB_F32, VB_SUM, NULL, NULL);
    if (on_device)
        must(cuda_copy(values, on_device, sizeof values));
    require(status != VB_OK || values[COUNT - 1] == (float)vb_size(comm), "a sum is wrong");
    return status;
}

/* Small pages take the kernel longest to tear down. The child has a session of its own, so that the
 * launcher leaves it alive. */
static void grow_heavy(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "cannot map that much memory");
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    memset(memory, 1, bytes);
    pid_t child = fork();
    require(child >= 0, "cannot fork");
    if (child == 0) {
        setsid();
        sleep(CHILD_SECONDS);
        _exit(EXIT_SUCCESS);
    }
}

static void die_at(int64_t time)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec when = {.it_value = clock_timespec(time)};
    require(!timer_create(CLOCK_MONOTONIC, &event, &timer) &&
                !timer_settime(timer, TIMER_ABSTIME, &when, NULL),
            "cannot set a timer");
}

static void run_trial(int victim, size_t bytes)
{
    if (vb_rank(comm) == victim && bytes)
        grow_heavy(bytes);
    must(sum_ones());
    /* The delay varies, so that deaths fall evenly between two polls of the liveness pages. */
    int64_t death = greatest(clock_after_ms(FUSE_MS + vb_restarts(comm) * 7 % 20));
    if (vb_rank(comm) == victim)
        die_at(death);
    while (sum_ones() == VB_OK)
        continue;
    int64_t noticed = clock_now();
    must(vb_reform(comm));
    must(sum_ones());
    int64_t recovered = greatest(clock_now());
    noticed = greatest(noticed);
    require(vb_size(comm) == ranks - 1, "the survivors did not go on alone");
    if (vb_rank(comm) == 0)
        printf("victim %d noticed %.2f recovered %.2f\n", victim,
               (double)(noticed - death) / MILLISECOND, (double)(recovered - death) / MILLISECOND);
}

int main(int argc, char **argv)
{
    require(argc == 5, "usage: recovery RANKS ROUNDS GIB host|device");
    ranks = (int)strtol(argv[1], NULL, 10);
    long trials = strtol(argv[2], NULL, 10) * ranks;
    size_t bytes = strtoul(argv[3], NULL, 10) * GIB;
    bool uses_gpu = strcmp(argv[4], "device") == 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (uses_gpu)
        must(cuda_start_for_rank(command_local_rank()));
    must(vb_init(NULL, &comm));
    if (uses_gpu)
        must(vb_alloc_device(comm, COUNT * sizeof(float), &on_device));
    for (;;) {
        for (; vb_size(comm) < ranks; usleep(10000))
            must(vb_admit(comm, NULL));
        if (vb_restarts(comm) >= trials)
            break;
        run_trial(vb_restarts(comm) % ranks, bytes);
    }
    must(vb_finalize(comm));
    return EXIT_SUCCESS;
}
