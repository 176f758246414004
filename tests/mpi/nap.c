/* Preloaded into the tests' ranks, so that one that waits in MPI sleeps a little between polls.
 * With more processes than cores, each message would otherwise take several whole time slices. */
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#define POLLS_PER_NAP 16

/* Open MPI calls this when it is idle, if it is told to. */
int sched_yield(void)
{
    return usleep(50);
}

/* MPICH never does, but it polls UCX whenever it waits. */
unsigned ucp_worker_progress(void *worker);
unsigned ucp_worker_progress(void *worker)
{
    static __typeof__(ucp_worker_progress) *_Atomic real;
    static _Atomic unsigned polls;
    if (!real)
        real = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_progress");
    if (++polls % POLLS_PER_NAP == 0)
        sched_yield();
    return real(worker);
}
