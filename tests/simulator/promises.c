/* What must hold, whatever the faults:
 *
 *   - All processes agree on the members of each generation.
 *   - Two groups of a job never both go on, and none runs outside the job's bounds.
 *   - The job never goes on, or starts anew, without a rank that holds its state while one is alive
 *     and within reach.
 *   - A rank is lost, or a restart is spent, only for a fault that has really happened.
 *   - A reset connection is no such fault, and loses or doubles no message (trainer.c).
 *   - The job is ended only once no rank stays that holds its state, or no restart is left.
 *   - Once the faults are over, survivors that have a quorum go on, and take in those that wait.
 *
 * The exceptions here are those that docs/elastic.md lists as undecidable. */
#include <inttypes.h>
#include <string.h>

#include "base/message.h"
#include "membership/vote.h"
#include "tests/simulator/world.h"

#define GENERATIONS_MAX 8192
/* How long after a partition TCP may still be waiting to try again. */
#define AFTERMATH (5 * SECOND)

static Verbena__Generation *generations[GENERATIONS_MAX];
static int generation_count;
static const Verbena__Generation *last_stepped, *last_run, *displaced;

void promises_start(void)
{
    while (generation_count) {
        generation_count--;
        message_free(&generations[generation_count]);
    }
    last_stepped = last_run = displaced = NULL;
}

static struct short_text list_members(const Verbena__Generation *generation)
{
    struct short_text list = {""};
    text_append(list.text, sizeof list.text, "generation %" PRIu64 " of job %04x (",
                generation->number, (unsigned)(generation->job & 0xffff));
    for (size_t rank = 0; rank < generation->n_members; rank++)
        text_append(list.text, sizeof list.text, "%sp%d", rank ? " " : "",
                    process_find(generation->members[rank]->id)->number);
    text_append(list.text, sizeof list.text, ")");
    return list;
}

static int index_of(const Verbena__Generation *generation)
{
    for (int i = generation_count; i--;)
        if (generations[i]->job == generation->job &&
            generations[i]->number == generation->number &&
            generation_hash_members(generations[i]) == generation_hash_members(generation))
            return i;
    return -1;
}

static const Verbena__Generation *newest_of(uint64_t job)
{
    const Verbena__Generation *newest = NULL;
    for (int i = 0; i < generation_count; i++)
        if (generations[i]->job == job && (!newest || generations[i]->number >= newest->number))
            newest = generations[i];
    return newest;
}

const Verbena__Generation *promises_newest_generation(void)
{
    return last_run ? newest_of(last_run->job) : NULL;
}

bool promises_is_member(const struct process *process)
{
    const Verbena__Generation *newest = promises_newest_generation();
    return newest && generation_find(newest, process->membership.id) >= 0;
}

static void give_up_as_undecidable(const char *reason)
{
    tell(NULL, "UNDECIDABLE: %s", reason);
    if (world.outcome == UNDER_WAY)
        world.outcome = UNDECIDABLE;
}

/* ---- A new start ---- */

static bool is_disturbed(void)
{
    return world.disturbances ||
           (world.disturbed_until && world.now < world.disturbed_until + AFTERMATH);
}

/* It has the job's state, and has not given up. That may be a bad newcomer, if it has started the
 * job anew behind its firewall. */
static bool is_survivor(const struct process *process)
{
    return process->is_alive && process->has_run &&
           membership_status(&process->membership) != ACCEPTOR_LEAVING;
}

/* Among the members of the job that has run last. */
static const struct process *find_survivor(void)
{
    const Verbena__Generation *newest = promises_newest_generation();
    for (size_t rank = 0; newest && rank < newest->n_members; rank++) {
        const struct process *process = process_find(newest->members[rank]->id);
        if (is_survivor(process))
            return process;
    }
    return NULL;
}

/* Whether nothing could have told those who start the job of an earlier group. Under etcd,
 * something always can. */
static bool is_blind(const Verbena__Generation *first, bool *starts_at_once)
{
    const Verbena__Generation *old = promises_newest_generation();
    int64_t fresh = 0, without_spares = 0, witnesses = 0;
    for_each_living(process)
    {
        bool is_founder = generation_find(first, process->membership.id) >= 0;
        fresh += is_founder && !process->predecessor && !process->saw_group;
        witnesses += is_founder &&
                     (process->saw_group ||
                      (old && process->predecessor && process->predecessor->page->job == old->job));
        without_spares += (is_founder || !process->membership.latest) &&
                          (process->predecessor || !process->saw_group);
    }
    *starts_at_once = fresh == world.settings.max_ranks;
    return !settings_use_etcd(&world.settings) &&
           (!witnesses || without_spares >= world.settings.max_ranks);
}

static void check_founding(const Verbena__Generation *first)
{
    const struct process *survivor = find_survivor();
    bool starts_at_once, is_undecidable = is_blind(first, &starts_at_once);
    if (is_undecidable && is_disturbed() && strchr(world.settings.endpoints, ','))
        give_up_as_undecidable(
            "processes that cannot reach each other may start the job at different endpoints");
    if (!survivor)
        return;
    if (!is_disturbed() && !(is_undecidable && starts_at_once))
        fail_run("the job starts anew as %s, though p%d has its state and is within reach",
                 list_members(first).text, survivor->number);
    else if (is_undecidable)
        give_up_as_undecidable("processes that cannot know of the survivors start the job anew");
    /* Otherwise the survivors must stop. */
    world.failures++;
    for_each_living(process) process->may_be_lost = true;
}

/* ---- Generations ---- */

/* A firewall that rejects calls makes a member look as if it had exited. */
static void check_ending(const Verbena__Generation *last)
{
    for (size_t rank = 0; rank < last->n_members; rank++) {
        const struct process *member = process_find(last->members[rank]->id);
        if (is_survivor(member) && !member->wants_to_leave && !world.has_rejected_calls)
            fail_run("an empty generation evicts p%d, which has the job's state", member->number);
    }
}

static void check_new_generation(const Verbena__Generation *generation)
{
    tell(NULL, "%s is decided, with %u restarts", list_members(generation).text,
         generation->restarts);
    const Verbena__Generation *newest = newest_of(generation->job);
    if (!generation->number)
        check_founding(generation);
    if (!generation->n_members && newest)
        check_ending(newest);
    if (world.settings.max_restarts >= 0 && generation->number &&
        generation->restarts > world.settings.max_restarts)
        fail_run("%s is past the limit of restarts", list_members(generation).text);
    if (newest && newest->number >= generation->number && !world.etcd_has_forgotten)
        fail_run("split: %s is decided after %s", list_members(generation).text,
                 list_members(newest).text);
    if (!world.is_rough && (int)generation->restarts > world.failures)
        fail_run("%u restarts are spent on %d failures", generation->restarts, world.failures);
    /* A first generation gets no second try, so there a bad newcomer does cost a restart. */
    bool is_doomed = false;
    for (size_t rank = 0; !generation->number && rank < generation->n_members; rank++)
        is_doomed |= process_find(generation->members[rank]->id)->is_bad;
    world.failures += is_doomed;
    if (generation_count == GENERATIONS_MAX)
        fail_run("livelock: the run takes more than %d generations", GENERATIONS_MAX);
    else
        generations[generation_count++] = message_copy(generation);
}

static void check_new_run(const Verbena__Generation *generation)
{
    bool has_state = false;
    for (size_t rank = 0; rank < generation->n_members; rank++) {
        struct process *member = process_find(generation->members[rank]->id);
        has_state |= member->has_run;
        member->has_run = true;
    }
    if (generation->number && !has_state)
        fail_run("%s runs, though none of its members has the job's state",
                 list_members(generation).text);
    if (!generation->number || !last_run || last_run->job == generation->job)
        last_run = generation;
}

void promises_check_process(struct process *process)
{
    const Verbena__Generation *latest = process->membership.latest,
                              *adopted = process->roster.generation;
    const struct rendezvous_client *client = process->membership.rendezvous;
    if (client && !client->first_generation && !latest)
        process->saw_group = client->saw_group;
    if (latest && index_of(latest) < 0)
        check_new_generation(latest);
    if (world.outcome != UNDER_WAY || !adopted || !vote_enter(process->page, adopted->number).ran)
        return;
    int index = index_of(adopted);
    if (!last_run || index > index_of(last_run))
        check_new_run(generations[index]);
}

void promises_check_step(const Verbena__Generation *stepping)
{
    const Verbena__Generation *generation = generations[index_of(stepping)];
    int64_t size = (int64_t)generation->n_members;
    if (world.settings.elastic &&
        (size < world.settings.min_ranks || size > world.settings.max_ranks))
        fail_run("%s runs outside the job's bounds", list_members(generation).text);
    if (generation == last_stepped)
        return;
    bool is_older = last_stepped && (generation->job == last_stepped->job
                                         ? generation->number <= last_stepped->number
                                         : generation->job != last_run->job);
    if (!is_older) {
        tell(NULL, "%s takes its first step", list_members(generation).text);
        last_stepped = generation;
    } else if (world.etcd_has_forgotten &&
               (generation != displaced || world.now <= world.unfenced_until)) {
        /* Whichever group etcd hears of first is the job's now, and the other must stop. */
        displaced = last_stepped;
        last_stepped = last_run = generation;
    } else if (!settings_use_etcd(&world.settings) || world.now > world.unfenced_until) {
        fail_run("split: %s takes a step after %s has", list_members(generation).text,
                 list_members(last_stepped).text);
    }
}

void promises_check_exit(const struct process *process, vb_status status)
{
    /* A first generation gets no second try, even if it has only lost a lease. */
    world.failures += !process->has_run && process->control.excused && process->roster.generation &&
                      !process->roster.generation->number;
    /* The launchers then end the job. */
    if (status == VB_ERR_ABORTED && world.settings.max_restarts >= 0 &&
        world.outcome == UNDER_WAY &&
        (world.is_rough || world.failures > world.settings.max_restarts))
        world.outcome = PASSED;
    /* It may hear of a new start in etcd before the founder does. That is checked then. */
    for_each_living(founder) if (founder->membership.registry.founding) return;
    if (!process->has_run && !process->is_bad && !world.is_rough && world.has_only_resets &&
        status != VB_ERR_TIMEOUT)
        fail_run("resets keep p%d from joining", process->number);
    if (process->has_run && !process->may_be_lost && !process->wants_to_leave && !world.is_rough)
        fail_run("the healthy p%d is lost, with %s", process->number, vb_status_name(status));
}

/* ---- Going on ---- */

static bool is_watched(const struct process *dead)
{
    for_each_living(process)
    {
        const struct failure_detector *detector = &process->membership.detector;
        bool maps = detector->predecessor == dead->page;
        if (maps && !process->is_bad && !process->membership.latest)
            return true;
        for (int i = 0; i < detector->count; i++)
            maps |= detector->neighbours[i].page == dead->page;
        if (maps && process->has_run &&
            generation_find(promises_newest_generation(), process->membership.id) >= 0)
            return true;
    }
    return false;
}

/* A process that chose to exit counts, since it should have left its vote behind. */
static bool has_votes_among(const Verbena__Generation *generation, int ranks)
{
    int votes = 0;
    bool with_rank_0 = false;
    for (int rank = 0; rank < ranks; rank++) {
        const struct process *member = process_find(generation->members[rank]->id);
        struct liveness_page copy = {.vote = member->page->vote};
        struct vote vote = vote_enter(&copy, generation->number);
        bool can_vote = member->is_alive || (!member->was_killed && !member->is_bad && vote.ran) ||
                        (is_watched(member) && !vote.accepted && !vote.superseded);
        votes += can_vote;
        with_rank_0 |= can_vote && rank == 0;
    }
    return is_quorum(votes, with_rank_0, ranks);
}

/* Whether the members that had heard of the generation were all killed before they could tell the
 * rest. */
static bool died_with_its_members(const Verbena__Generation *generation)
{
    bool has_died = false;
    for (size_t rank = 0; rank < generation->n_members; rank++) {
        const struct process *member = process_find(generation->members[rank]->id);
        if (!member->page->size || member->page->generation != generation->number)
            continue;
        if (member->is_alive)
            return false;
        has_died = true;
    }
    return has_died;
}

static bool has_sound_survivor(const Verbena__Generation *generation)
{
    for (size_t rank = 0; rank < generation->n_members; rank++) {
        const struct process *member = process_find(generation->members[rank]->id);
        if (is_survivor(member) && !member->is_bad)
            return true;
    }
    return false;
}

bool promises_job_must_go_on(void)
{
    const Verbena__Generation *newest = promises_newest_generation();
    const struct process *survivor = find_survivor();
    /* A bad newcomer may have become rank 0, or such ones may be all that is left, and their
     * firewall is a fault that never ends. */
    const struct process *rank_0 = survivor ? process_find(newest->members[0]->id) : NULL;
    if (!survivor || (rank_0->is_alive ? rank_0->is_bad : !has_sound_survivor(newest)))
        return false;
    if (settings_use_etcd(&world.settings))
        return true;
    if (died_with_its_members(newest))
        return false;
    bool among_all = has_votes_among(newest, (int)newest->n_members);
    bool among_voters = has_votes_among(newest, generation_count_voters(newest));
    if (rank_0->is_alive)
        return newest == last_run ? among_all : among_voters;
    return among_all && among_voters;
}
