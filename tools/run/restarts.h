/* What the keeper does when a rank has ended: it replaces that, starts all anew, or fails the job.
 */
#pragma once

#include <sys/wait.h>

#include "tools/run/keeper_state.h"

bool restarts_fill(struct keeper *keeper, struct slot *slot);
/* Ranks that form an elastic group replace each other one by one, and need no meeting. */
void restarts_look_for_rendezvous(struct keeper *keeper);
void restarts_start_all_anew(struct keeper *keeper, int restarts, int cause);
void restarts_give_up(struct keeper *keeper, int exit_code);
/* Takes one child that has ended, if there is one. It is reaped last, so that until then its id
 * cannot name a stranger's process group. */
bool restarts_reap(struct keeper *keeper, idtype_t kind, pid_t pid);
void restarts_dismiss_surplus(const struct keeper *keeper, int number);
