/* A rank for the tests of `verbena run`, `status` and `metrics`. It prints a line in each
 * generation, and goes on until a signal says otherwise:
 *
 *     SIGUSR1  all ranks finish       SIGUSR2  this one leaves       SIGWINCH  it calls no more
 *
 * An argument changes its habits:
 *
 *     exit          it exits on an error, where it would re-form
 *     never-admits  it does not call vb_admit
 *     asks          it leaves when vb_should_leave says so
 *     straggles     as rank 1, it comes late to every operation
 *     handles       it leaves on SIGTERM
 */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "verbena.h"

#define PAUSE_US 10000

static volatile sig_atomic_t request;

static const char *habit = "";

static bool has_habit(const char *name)
{
    return strcmp(habit, name) == 0;
}

static void note_request(int number)
{
    request = number;
}

static void check(vb_status status)
{
    if (status != VB_OK) {
        printf("pid %d fails: %s\n", getpid(), vb_last_error());
        _exit(3);
    }
}

/* Returns VB_OK when it is time to finalize. */
static vb_status work(vb_comm *comm)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.name = "votes\033[2J\n\xff";
    for (int64_t announced = -1;; usleep(PAUSE_US)) {
        if (request == SIGWINCH)
            printf("idle: pid %d\n", getpid());
        while (request == SIGWINCH)
            usleep(PAUSE_US);
        if (has_habit("straggles") && vb_rank(comm) == 1)
            usleep(10 * PAUSE_US);
        int32_t finish = request == SIGUSR1;
        vb_status status = vb_allreduce(comm, &finish, &finish, 1, VB_I32, VB_MAX, &opts, NULL);
        if (status != VB_OK || finish)
            return status;
        bool is_told = has_habit("asks") && vb_should_leave(comm);
        if (announced != vb_generation(comm))
            printf("rank %d of %d, restarts %d: pid %d\n", vb_rank(comm), vb_size(comm),
                   vb_restarts(comm), getpid());
        announced = vb_generation(comm);
        if (request == SIGUSR2 || request == SIGTERM || is_told)
            return vb_leave(comm);
        status = has_habit("never-admits") ? VB_OK : vb_admit(comm, NULL);
        if (status != VB_OK)
            return status;
    }
}

int main(int argc, char **argv)
{
    signal(SIGUSR1, note_request);
    signal(SIGUSR2, note_request);
    signal(SIGWINCH, note_request);
    habit = argc > 1 ? argv[1] : "";
    if (has_habit("handles"))
        signal(SIGTERM, note_request);
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("started: pid %d\n", getpid());

    vb_comm *comm;
    check(vb_init(NULL, &comm));
    check(vb_set_group_name(comm, "puppets"));
    for (vb_status status; (status = work(comm)) != VB_OK;)
        check(has_habit("exit") ? status : vb_reform(comm));
    check(vb_finalize(comm));
    printf("finished: pid %d\n", getpid());
    return EXIT_SUCCESS;
}
