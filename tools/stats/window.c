/* Neither a step's number nor its time tells it apart alone: numbers come again in the next epoch
 * or after a failure, and one rank may be steps ahead of another. So a step is matched by its
 * number, and among equal numbers by its time. */
#include "tools/stats/window.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/heap.h"

/* Beyond the steps that were asked for, since members may be that far apart. */
#define SPARE_STEPS 64

struct step_start {
    uint64_t number, generation;
    int64_t begin;
    struct position position;
};

/* One member's steps, in order. */
struct step_index {
    struct step_start *steps;
    size_t count, capacity;
    uint64_t first_generation, last_generation;
};

struct window {
    struct step_index *members;
    int count;
    size_t kept_steps;       /* of each member, at least */
    struct step_start first; /* its begin is 0 until there is a reason to skip any */
};

static void start_no_earlier(struct window *window, struct step_start step)
{
    if (step.begin > window->first.begin)
        window->first = step;
}

static vb_status add_step(struct step_index *index, size_t kept_steps, struct step_start step)
{
    if (index->count / 2 == kept_steps) {
        memmove(index->steps, index->steps + kept_steps, kept_steps * sizeof step);
        index->count = kept_steps;
    }
    if (index->count == index->capacity) {
        struct step_start *more = heap_resize(index->steps, 2 * index->count + 2, sizeof step);
        if (!more)
            return VB_ERR_NOMEM;
        index->steps = more;
        index->capacity = 2 * index->count + 2;
    }
    index->steps[index->count++] = step;
    return VB_OK;
}

static vb_status index_member(struct window *window, struct member *member)
{
    struct step_index *index = &window->members[member->index];
    index->first_generation = member->generation;
    bool in_step = false;
    for (uint64_t seen = 0;;) {
        struct piece piece;
        vb_status status = member_next_header(member, &piece);
        bool at_end = !piece.device;
        piece_free(&piece);
        if (status != VB_OK || at_end)
            return status;
        struct step_start step = {piece.step, member->generation, piece.begin, piece.position};
        if (piece.in_step && !(in_step && index->steps[index->count - 1].number == piece.step)) {
            TRY(add_step(index, window->kept_steps, step));
            /* The first may have lost its beginning. */
            if (++seen == 2 && member->files->part)
                start_no_earlier(window, step);
        }
        in_step = piece.in_step && !piece.end;
        index->last_generation = member->generation;
    }
}

/* The latest step of any member that began before that one, and its member. */
static const struct step_start *find_earlier(const struct window *window,
                                             const struct step_start *later,
                                             const struct step_index **owner)
{
    const struct step_start *best = NULL;
    for (int member = 0; member < window->count; member++) {
        const struct step_index *index = &window->members[member];
        size_t end = index->count;
        while (later && end &&
               (index->steps[end - 1].begin >= later->begin ||
                index->steps[end - 1].number == later->number))
            end--;
        if (end && (!best || index->steps[end - 1].begin > best->begin)) {
            best = &index->steps[end - 1];
            *owner = index;
        }
    }
    return best;
}

/* Goes back along one member's steps, and on to another's where that member joined. */
static vb_status count_back(struct window *window, size_t steps)
{
    const struct step_index *owner = NULL;
    const struct step_start *step = find_earlier(window, NULL, &owner);
    if (!step)
        return FAIL(VB_ERR_INVALID, "--last counts steps, and the job marked none");
    while (step && --steps)
        step = step > owner->steps ? step - 1 : find_earlier(window, step, &owner);
    if (step)
        start_no_earlier(window, *step);
    return VB_OK;
}

/* NULL if the member had gone by then. */
static const struct step_start *find_start(const struct step_index *index,
                                           const struct step_start *first)
{
    const struct step_start *same = NULL, *next = NULL;
    for (size_t i = 0; i < index->count; i++) {
        const struct step_start *step = &index->steps[i];
        if (step->number == first->number &&
            (!same || llabs(step->begin - first->begin) < llabs(same->begin - first->begin)))
            same = step;
        if (!next && step->begin >= first->begin)
            next = step;
    }
    bool was_member =
        index->first_generation <= first->generation && first->generation <= index->last_generation;
    return was_member && same ? same : next;
}

static vb_status choose(struct window *window, struct folder *folder, size_t last_steps,
                        struct position *starts)
{
    for (int i = 0; i < folder->count; i++)
        TRY(index_member(window, &folder->members[i]));
    if (last_steps)
        TRY(count_back(window, last_steps));
    for (int i = 0; i < folder->count; i++) {
        const struct step_start *step = find_start(&window->members[i], &window->first);
        if (!window->first.begin)
            starts[i] = (struct position){folder->members[i].files};
        else if (step)
            starts[i] = step->position;
    }
    return folder_start_at(folder, starts);
}

vb_status window_choose(struct folder *folder, size_t last_steps)
{
    if (!last_steps && !folder->is_trimmed)
        return VB_OK;
    struct window window = {heap_calloc(folder->count, sizeof *window.members), folder->count,
                            last_steps ? last_steps + SPARE_STEPS : SIZE_MAX};
    struct position *starts = heap_calloc(folder->count, sizeof *starts);
    vb_status status =
        window.members && starts ? choose(&window, folder, last_steps, starts) : VB_ERR_NOMEM;
    for (int i = 0; window.members && i < window.count; i++)
        free(window.members[i].steps);
    free(window.members);
    free(starts);
    return status;
}
