#include "session/communicator.h"

#include "session/layout.h"

/* Each use of a name gives a new id. So a peer that is still in the last group of that name, or
 * already in the next, cannot be taken for a member of this one. That takes a count for each name,
 * which stays until the generation ends. */
struct subgroup_name {
    struct hash_node node;
    uint64_t uses;
};

static void destroy(struct communicators *communicators, struct communicator *communicator)
{
    if (communicator->handle)
        communicator->handle->communicator = NULL;
    list_remove(&communicator->node);
    hash_table_remove(&communicators->by_id, &communicator->by_id);
    if (communicator->collectives.runner.engine)
        collectives_free(&communicator->collectives);
    layout_free(&communicator->layout);
    free(communicator->group.members);
    free(communicator);
}

/* Sets the group's rank, and gives the handle's view of it. */
static vb_comm find_self(const struct roster *roster, struct group *group)
{
    vb_comm view = {.size = group->size};
    for (int rank = 0; rank < group->size; rank++) {
        if (group->members[rank] == roster->rank) {
            view.rank = group->rank = rank;
            view.local_rank = view.local_size;
        }
        view.local_size +=
            roster->members[group->members[rank]]->host == roster->members[roster->rank]->host;
    }
    return view;
}

static vb_status make_parts(struct communicators *communicators, struct communicator *communicator,
                            vb_comm *handle, const int *members)
{
    const struct roster *roster = communicators->engine->roster;
    struct group *group = &communicator->group;
    if (!(group->members = heap_calloc(group->size, sizeof *group->members)))
        return VB_ERR_NOMEM;
    for (int rank = 0; rank < group->size; rank++)
        group->members[rank] = members ? members[rank] : rank;
    vb_comm view = find_self(roster, group);
    TRY(layout_create(roster, group->members, group->size, &communicator->layout));
    TRY(collectives_init(&communicator->collectives, communicators->engine, group,
                         &communicator->layout, communicators->tuning,
                         communicators->cache_bytes / MAX(view.local_size, 1)));
    text_copy(group->name, sizeof group->name, handle->name);
    communicator->handle = handle;
    handle->communicator = communicator;
    handle->rank = view.rank;
    handle->size = view.size;
    handle->local_rank = view.local_rank;
    handle->local_size = view.local_size;
    return VB_OK;
}

vb_status communicator_create(struct communicators *communicators, vb_comm *handle, uint64_t id,
                              const int *members, int size)
{
    struct communicator *communicator = heap_calloc(1, sizeof *communicator);
    if (!communicator)
        return VB_ERR_NOMEM;
    struct group *group = &communicator->group;
    group->id = group->history.call_hash = id;
    group->size = size;
    list_init(&group->collectives);
    list_init(&group->messages);
    list_append(&communicators->all, &communicator->node);
    hash_table_insert(&communicators->by_id, &communicator->by_id, id);
    vb_status status = make_parts(communicators, communicator, handle, members);
    if (status != VB_OK)
        destroy(communicators, communicator);
    return status;
}

vb_status communicator_create_named(struct communicators *communicators, vb_comm *handle,
                                    uint64_t name, const int *members, int size)
{
    struct subgroup_name *known =
        hash_table_get(&communicators->subgroup_names, name, struct subgroup_name, node);
    if (!known) {
        if (!(known = heap_calloc(1, sizeof *known)))
            return VB_ERR_NOMEM;
        hash_table_insert(&communicators->subgroup_names, &known->node, name);
    }
    const struct communicator *last = communicator_find(communicators, hash_mix(name, known->uses));
    if (last && last->handle)
        return FAIL(VB_ERR_INVALID, "these ranks have a subgroup with this tag already");
    TRY(communicator_create(communicators, handle, hash_mix(name, known->uses + 1), members, size));
    known->uses++;
    return VB_OK;
}

void communicator_finalize(struct communicators *communicators, struct communicator *communicator)
{
    /* After a fault the transports may hold its requests, so it stays until they are halted. */
    if (!engine_is_healthy(communicators->engine))
        return;
    struct group *group = &communicator->group;
    history_add(&group->history, &(struct call){.kind = CALL_FINALIZE}, NULL);
    communicators->finalized[communicators->finalized_count++ % FINALIZED_GROUPS_KEPT] =
        (struct finalized_group){group->id, group->history.sequence, group->history.call_hash};
    runner_close_channels(&communicator->collectives.runner);
    destroy(communicators, communicator);
    engine_nudge(communicators->engine); /* the flush may have finished another group's send */
}

struct communicator *communicator_find(struct communicators *communicators, uint64_t id)
{
    return hash_table_get(&communicators->by_id, id, struct communicator, by_id);
}

bool communicator_recall(struct communicators *communicators, uint64_t id, uint64_t sequence,
                         struct call_history *history)
{
    const struct communicator *communicator = communicator_find(communicators, id);
    if (communicator) {
        history_recall(&communicator->group.history, sequence, history);
        history->awaits_stream = group_awaits_stream(&communicator->group);
        return true;
    }
    for (size_t i = 0; i < MIN(communicators->finalized_count, FINALIZED_GROUPS_KEPT); i++) {
        const struct finalized_group *group = &communicators->finalized[i];
        if (group->id != id)
            continue;
        history->finalized = true;
        history->latest = history->calls[0].sequence = group->sequence;
        history->calls[0].call_hash = group->call_hash;
        call_describe(&(struct call){.kind = CALL_FINALIZE}, NULL, history->calls[0].text);
        history->count = group->sequence <= sequence;
        return true;
    }
    return false;
}

static void free_name(struct hash_node *node)
{
    free(container_of(node, struct subgroup_name, node));
}

void communicator_destroy_all(struct communicators *communicators)
{
    list_for_each (communicator, &communicators->all, struct communicator, node)
        destroy(communicators, communicator);
    hash_table_clear(&communicators->by_id, NULL);
    hash_table_clear(&communicators->subgroup_names, free_name);
}
