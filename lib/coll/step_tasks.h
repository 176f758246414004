/* Has the executor do a step's copy or reduction. */
#pragma once

#include "coll/runner.h"

/* Both tell whether the step's tasks are done. If scratch runs out they end the generation. A send
 * has tasks only if it is staged, and they leave its request pointing at the result. */
bool step_tasks_start(struct runner *runner, struct active_step *step);
bool step_tasks_continue(struct runner *runner, struct active_step *step);
/* For a staged step that has ended. */
void step_tasks_free_scratch(struct runner *runner, struct active_step *step);
