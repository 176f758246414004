/* The calling process's children, adopted ones included. */
#pragma once

#include <signal.h>
#include <sys/types.h>

#include "base/text.h"

#define NO_SESSION ((pid_t)-2)

bool children_exist(void);
/* Signals each child outside the spared session, and the process group that it leads. Returns how
 * many it reached. */
int children_signal(int number, pid_t spared_session);
/* Kills and reaps them. In a subreaper, that ends all their descendants too. */
void children_kill(pid_t spared_session);

/* What waitid found, as waitpid would give it. */
int child_wait_status(const siginfo_t *info);
/* Of a wait status: the exit code that a shell gives, and words like "exited with status 3". */
int child_exit_code(int status);
struct short_text child_fate(int status);
