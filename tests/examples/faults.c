/* Preloaded into the elastic example, this kills its ranks at chosen points. The job's count of
 * restarts, on which all ranks agree, says which comes next:
 *
 *     0   4 ranks   the last rank dies in a step's last bucket
 *     1   3 ranks   so does rank 0
 *     2   2 ranks   they train, and then let the replacements come
 *         4 ranks   the root dies in the broadcast of the state
 *     3   4 ranks   a joiner dies in that broadcast
 *     4   4 ranks   they train to the end
 *
 * Replacements wait until the file that GATE names exists. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <verbena.h>

enum { FULL_SIZE = 4, BUCKETS = 4, STEPS_BETWEEN = 5, PAUSE_US = 5000 };

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static int buckets; /* started in this generation */

static void die(const vb_comm *comm, const char *where)
{
    printf("rank %d of %d dies in %s\n", vb_rank(comm), vb_size(comm), where);
    raise(SIGKILL);
}

static const char *gate(void)
{
    const char *path = getenv("GATE");
    if (!path)
        abort();
    return path;
}

vb_status vb_init(const vb_config *config, vb_comm **comm)
{
    while (getenv("VERBENA_PREDECESSOR") && access(gate(), F_OK))
        usleep(PAUSE_US);
    return REAL(vb_init)(config, comm);
}

vb_status vb_allreduce(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                       vb_op op, const vb_opts *opts, vb_work **work)
{
    vb_status status = REAL(vb_allreduce)(comm, in, out, count, dtype, op, opts, work);
    int restarts = vb_restarts(comm), victim = restarts == 0 ? FULL_SIZE - 1 : 0;
    if (work && ++buckets == STEPS_BETWEEN * BUCKETS && restarts < 2 && vb_rank(comm) == victim)
        die(comm, "the last bucket");
    return status;
}

vb_status vb_broadcast(vb_comm *comm, void *buf, size_t count, vb_dtype dtype, int root,
                       const vb_opts *opts, vb_work **work)
{
    buckets = 0;
    int restarts = vb_restarts(comm);
    int victim = restarts == 2 ? root : restarts == 3 ? FULL_SIZE - 1 : -1;
    if (vb_size(comm) != FULL_SIZE || vb_rank(comm) != victim)
        return REAL(vb_broadcast)(comm, buf, count, dtype, root, opts, work);
    vb_work *started;
    vb_status status = REAL(vb_broadcast)(comm, buf, count, dtype, root, opts, &started);
    die(comm, "the broadcast");
    return status;
}

/* Where the plan needs more ranks, training pauses until one comes. */
vb_status vb_admit(vb_comm *comm, int *joined)
{
    int restarts = vb_restarts(comm), count = 0;
    bool needs_more = vb_size(comm) < FULL_SIZE && restarts != 1 &&
                      (restarts == 0 || buckets >= STEPS_BETWEEN * BUCKETS);
    if (needs_more && restarts == 2)
        close(creat(gate(), 0600));
    vb_status status;
    while ((status = REAL(vb_admit)(comm, &count)) == VB_OK && needs_more && !count)
        usleep(PAUSE_US);
    if (joined)
        *joined = count;
    return status;
}
