/* The joiners form a first generation when all of this holds: no member is connected to the server,
 * the minimum of joiners has come, the last call for more is over, and no earlier group of the job
 * can still be running.
 *
 * The last point is the hard one, since the server may be new while the old members are merely out
 * of reach. It holds in these cases, for which *spares* are joiners that have seen the job run, and
 * replace nobody:
 *
 *   - The job is new: no joiner replaces a member, and neither the joiners nor the server have seen
 *     the job run.
 *   - The joiners replace enough dead members to show that the last generation can have no
 *     successor.
 *   - A whole new set of processes has come: the job's maximum, without the spares.
 *   - With etcd, in place of those: no member holds a lease, and the minimum has come without the
 *     spares. They would take the job from members that are only paused.
 *
 * Unless the job is full, and is new or has lost all its members, the server first gives any
 * members RENDEZVOUS_CLAIM_PATIENCE to call.
 *
 * A job of a fixed size starts only once, and given_ranks.c has its rule. */
#include "membership/first_generation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/heap.h"
#include "bootstrap/member_info.h"
#include "membership/given_ranks.h"
#include "membership/rendezvous_server.h"
#include "membership/vote.h"

static int compare_joiners(const void *one, const void *other)
{
    const Verbena__Presence *a = *(Verbena__Presence *const *)one;
    const Verbena__Presence *b = *(Verbena__Presence *const *)other;
    if (a->order != b->order)
        return COMPARE((uint32_t)a->order, (uint32_t)b->order); /* with -1 last */
    return COMPARE(a->info->host, b->info->host) ?: COMPARE(a->info->pid, b->info->pid);
}

/* The dead member of the latest generation that any joiner replaces. If the job has been started
 * anew, generation numbers have started anew too, and the later start is the one with more
 * restarts. */
static const Verbena__Predecessor *latest_predecessor(Verbena__Presence **joiners, size_t count)
{
    const Verbena__Presence *latest = NULL;
    for (size_t i = 0; i < count; i++) {
        const Verbena__Presence *next = joiners[i];
        if (next->predecessor &&
            (!latest || (next->predecessor->job == latest->predecessor->job
                             ? next->predecessor->generation > latest->predecessor->generation
                             : next->restarts > latest->restarts)))
            latest = next;
    }
    return latest ? latest->predecessor : NULL;
}

/* Whether the generation can have no successor. That is so if all of its members died, or if a
 * quorum of them died without a vote, since every other quorum includes one of those. */
static bool is_proven_dead(const Verbena__Predecessor *last, Verbena__Presence **joiners,
                           size_t count, bool *all_died)
{
    int dead = 0, votes = 0;
    bool with_rank_0 = false;
    for (size_t i = 0; i < count; i++) {
        const Verbena__Predecessor *next = joiners[i]->predecessor;
        if (!next || next->job != last->job || next->generation != last->generation)
            continue;
        dead++;
        votes += !next->voted;
        with_rank_0 |= !next->voted && next->rank == 0;
    }
    *all_died = dead == (int)last->size;
    return *all_died || is_quorum(votes, with_rank_0, (int)last->size);
}

/* VB_PENDING if an earlier group may be running. *is_over says that none of its members is left. */
static vb_status check_no_group(const struct first_generation *state, Verbena__Presence **joiners,
                                size_t count, bool *is_over)
{
    const struct settings *settings = state->settings;
    bool has_run = state->knew_group, has_members = false;
    int64_t without_spares = 0;
    for (size_t i = 0; i < count; i++) {
        has_run |= joiners[i]->saw_group;
        has_members |= joiners[i]->sees_members;
        without_spares += !joiners[i]->saw_group || joiners[i]->predecessor;
    }
    if (has_members)
        return FAIL(VB_PENDING, "etcd lists members of the job, but none has called");

    /* Only those that get a rank seal their predecessors' votes. */
    const Verbena__Predecessor *last = latest_predecessor(joiners, count);
    *is_over = !has_run;
    bool proved =
        last ? is_proven_dead(last, joiners, MIN(count, (size_t)settings->max_ranks), is_over)
             : !has_run;
    if (settings_use_etcd(settings) ? without_spares >= settings->min_ranks
                                    : proved || without_spares >= settings->max_ranks)
        return VB_OK;
    return FAIL(VB_PENDING, "the job has run before, and its survivors may be running on beyond "
                            "reach");
}

static vb_status check_may_form(struct first_generation *state, Verbena__Presence **joiners,
                                size_t count, bool claimed, int64_t now)
{
    const struct settings *settings = state->settings;
    bool enough = count && count >= (size_t)settings->min_ranks;
    /* The network may have healed only as the last joiner came, so the members' time starts then.
     */
    int64_t unclaimed_since = state->unclaimed_since;
    state->unclaimed_since = NEVER;
    state->enough_since = enough ? MIN(state->enough_since, now) : NEVER;
    state->next_try = NEVER;
    if (claimed)
        return FAIL(VB_PENDING, "the job is running, but is full or has not called vb_admit");
    if (!enough)
        return FAIL(VB_PENDING,
                    "only %zu came, of the %" PRId64
                    " ranks that it needs; see whether the others failed to start",
                    count, settings->min_ranks);
    bool is_over;
    TRY(check_no_group(state, joiners, count, &is_over));
    state->unclaimed_since = MIN(unclaimed_since, now);

    /* With a list of endpoints, the job may have just started at another. */
    is_over &= settings_use_etcd(settings) || !strchr(settings->endpoints, ',');
    bool full = count >= (size_t)settings->max_ranks;
    int64_t start = MAX(full ? 0 : clock_add_ms(state->enough_since, settings->last_call_ms),
                        full && is_over ? 0 : state->unclaimed_since + RENDEZVOUS_CLAIM_PATIENCE);
    if (now >= start)
        return VB_OK;
    state->next_try = start;
    return FAIL(VB_PENDING, "the last call for more ranks was not over (VERBENA_LAST_CALL_MS)");
}

vb_status first_generation_try(struct first_generation *state, Verbena__Presence **joiners,
                               size_t count, bool claimed, int64_t now,
                               Verbena__Generation **generation)
{
    const struct settings *settings = state->settings;
    qsort(joiners, count, sizeof(Verbena__Presence *), compare_joiners);
    TRY(settings->elastic ? check_may_form(state, joiners, count, claimed, now)
                          : given_ranks_check(settings, joiners, count));
    Verbena__Generation first = VERBENA__GENERATION__INIT;
    first.n_members = MIN(count, (size_t)settings->world_size);
    if (!(first.members = heap_calloc(first.n_members, sizeof(Verbena__MemberInfo *))))
        return VB_ERR_NOMEM;
    first.job = hash_mix(state->seed, now);
    for (size_t rank = 0; rank < first.n_members; rank++) {
        first.members[rank] = joiners[rank]->info;
        first.restarts = MAX(first.restarts, joiners[rank]->restarts);
    }
    vb_status status = generation_copy(&first, generation);
    free(first.members);
    return status;
}
