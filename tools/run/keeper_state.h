/* What the keeper knows. keeper.c runs its loop, and leaves the decisions to ending.c, restarts.c
 * and nodes.c. */
#pragma once

#include <signal.h>

#include "tools/run/agent_store.h"
#include "tools/run/meeting.h"
#include "tools/run/slot.h"

#define for_each_slot(each, keeper)                                                                \
    for (struct slot *each = (keeper)->slots; /* NOLINT: declares a name */                        \
         (each) < (keeper)->slots + (keeper)->job->ranks; (each)++)

/* A grace period, SIGTERM, another grace period, SIGKILL. */
struct countdown {
    int64_t deadline; /* NEVER unless it runs */
    bool terminated;
};

/* From the start of all ranks to the end of their last process. */
struct round {
    int running;
    sigset_t sent; /* to the ranks: to die of one of these is no news */

    bool saw_failure;            /* of any rank */
    bool failed;                 /* beyond any restart */
    bool restarting;             /* all ranks are being ended, to start anew */
    int restart_cause;           /* the exit code for which they are */
    bool uses_rendezvous;        /* a process of this node has taken its page */
    const struct slot *finisher; /* the first whose process saw the job finish, and exited with 0 */
    bool finished_elsewhere;     /* all ranks of another node have ended well */

    struct countdown ending;    /* for every process */
    struct countdown dismissal; /* for those that a finished job has no use for */
};

struct keeper {
    struct job *job;
    struct slot *slots;
    struct loop loop;
    struct watch signals;
    struct meeting meeting;    /* open only while the launchers choose the places */
    struct agent_store *store; /* on node 0; each round has a fresh one */
    struct round round;
    struct timer hang_timer;
    bool suspended; /* as by Ctrl-Z */
    int restarts;   /* the job's count, with which the next round starts */
    int exit_code;
    int interruption; /* the first request to end that it has passed on, or 0 */
    bool orphaned;    /* the launcher has died */
};

static inline int64_t max_restarts(const struct keeper *keeper)
{
    return MAX(keeper->job->options.settings->max_restarts, 0);
}

static inline void keep_first_code(struct keeper *keeper, int exit_code)
{
    if (!keeper->exit_code)
        keeper->exit_code = exit_code;
}
