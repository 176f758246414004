/* Takes an algorithm's steps, and queues them for the runner as active steps. */
#pragma once

#include "coll/runner.h"

#define STEPS_RESERVED_MAX 1024

/* The runner's sink. */
void step_queue_take(struct step_sink *sink, const struct step *step);
/* If memory runs out, it ends the generation and gives false. */
bool step_queue_add_spare(struct runner *runner);

/* False if the algorithm has no round left. */
static inline bool step_queue_round(struct runner *runner)
{
    struct plan *plan = &runner->plan;
    if (runner->next_round == plan->rounds)
        return false;
    size_t before = runner->queued_count;
    plan->yield_round(plan, runner->next_round, &runner->sink);
    runner->next_round++;

    /* How many steps are active at once depends on the peers' pace. Make as many as can be, so that
     * a repeat of this operation allocates none. */
    size_t rounds_at_once = MIN(plan->rounds, STEP_SEND_WINDOW + 1);
    size_t most =
        runner->steps_ahead + runner->depth + (runner->queued_count - before) * rounds_at_once;
    while (unlikely(runner->steps_made < MIN(most, STEPS_RESERVED_MAX)) &&
           step_queue_add_spare(runner))
        continue;
    return true;
}
