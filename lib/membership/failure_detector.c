/* A member opens its neighbours' pages through /proc as each generation begins, since by the time
 * that one has died it is too late. Its own page is the launcher's if it was given one, and the
 * launcher also names the predecessor's. */
#include "membership/failure_detector.h"

#include <errno.h>
#include <signal.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "membership/vote.h"

/* The variables reach a rank's children too, and a later vb_init: the first to come takes it. */
static bool take_launchers_page(struct witness *witness, const struct settings *settings,
                                uint64_t member)
{
    if (vitals_open(settings->vitals, &witness->own, &witness->fd) != VB_OK) {
        log_warn("the launcher cannot follow this rank: VERBENA_VITALS: %s", vb_last_error());
        return false;
    }
    if (!atomic_compare_exchange_strong(&witness->own->member, &(uint64_t){0}, member)) {
        witness_close(witness);
        return false;
    }
    return true;
}

vb_status witness_open(struct witness *witness, const struct settings *settings, uint64_t member)
{
    if (settings->elastic && settings->vitals[0] &&
        take_launchers_page(witness, settings, member)) {
        if (settings->predecessor[0] &&
            vitals_open(settings->predecessor, &witness->predecessor, NULL) != VB_OK)
            return FAIL_WITHIN(VB_ERR_SYSTEM, "VERBENA_PREDECESSOR");
        return VB_OK;
    }
    TRY(vitals_create(&witness->own, &witness->fd));
    witness->own->member = member;
    return VB_OK;
}

static void forget_neighbours(struct witness *witness)
{
    while (witness->count)
        vitals_unmap(&witness->neighbours[--witness->count].vitals);
}

void witness_close(struct witness *witness)
{
    forget_neighbours(witness);
    vitals_unmap(&witness->predecessor);
    if (witness->own)
        fd_close(&witness->fd);
    vitals_unmap(&witness->own);
}

void witness_note(struct witness *witness, const Verbena__Generation *generation, int rank)
{
    struct vitals *own = witness->own;
    vote_enter(own, generation->number);
    own->job = generation->job;
    own->generation = generation->number;
    own->restarts = (int)generation->restarts;
    own->rank = rank;
    own->size = (int)generation->n_members;
}

/* A page can be opened only while its process lives, so one that is mapped already stays. */
static struct vitals *find_vitals(struct witness *old, const Verbena__MemberInfo *info)
{
    struct vitals *vitals = NULL;
    for (int i = 0; i < old->count; i++) {
        if (old->neighbours[i].vitals->member == info->id) {
            vitals = old->neighbours[i].vitals;
            old->neighbours[i] = old->neighbours[--old->count];
            return vitals;
        }
    }
    if (vitals_open(vitals_path((int)info->pid, info->vitals_fd).text, &vitals, NULL) == VB_OK &&
        vitals->member != info->id)
        vitals_unmap(&vitals);
    return vitals;
}

int witness_watch(struct witness *witness, const struct roster *roster)
{
    const Verbena__MemberInfo *own = roster->members[roster->rank];
    struct witness old = *witness;
    int vanished = -1, tried = 0;
    witness->count = 0;
    for (int i = 1; i < roster->size && tried < NEIGHBOURS_MAX; i++) {
        int rank = (roster->rank + i) % roster->size;
        const Verbena__MemberInfo *info = roster->members[rank];
        if (info->host != own->host || info->pid_space != own->pid_space)
            continue;
        tried++;
        struct vitals *vitals = find_vitals(&old, info);
        if (vitals)
            witness->neighbours[witness->count++] = (struct neighbour){vitals, rank};
        else if (kill((pid_t)info->pid, 0) && errno == ESRCH)
            vanished = rank;
    }
    forget_neighbours(&old);
    return vanished;
}

int witness_next_loss(struct witness *witness)
{
    for (int i = 0; i < witness->count; i++) {
        struct neighbour *neighbour = &witness->neighbours[i];
        if (!neighbour->reported && vitals_gone(neighbour->vitals)) {
            neighbour->reported = true;
            return neighbour->rank;
        }
    }
    return -1;
}

int witness_list_gone(struct witness *witness, struct vitals *gone[NEIGHBOURS_MAX + 1])
{
    int count = 0;
    for (int i = 0; i < witness->count; i++)
        if (vitals_gone(witness->neighbours[i].vitals))
            gone[count++] = witness->neighbours[i].vitals;
    if (witness->predecessor && vitals_gone(witness->predecessor))
        gone[count++] = witness->predecessor;
    return count;
}
