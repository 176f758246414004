/* The engine's life, from generation to generation, and the services that operations share.
 * progress.c drives it. */
#include "engine/engine.h"

#include "base/fd.h"
#include "engine/work.h"

vb_status engine_create(struct engine **made)
{
    struct engine *engine = heap_calloc(1, sizeof *engine);
    if (!engine)
        return VB_ERR_NOMEM;
    vb_status status = loop_open(&engine->loop);
    if (status == VB_OK)
        status = meter_open(&engine->meter);
    if (status != VB_OK) {
        loop_close(&engine->loop);
        free(engine);
        return status;
    }
    engine->counters = &engine->meter.page->counters;
    lock_init(&engine->lock);
    list_init(&engine->busy);
    list_init(&engine->listening);
    list_init(&engine->pending);
    list_init(&engine->callbacks);
    list_init(&engine->spares);
    engine->halted = true;
    engine->holders = 1;
    engine->fork_depth = fd_fork_depth;
    *made = engine;
    return VB_OK;
}

void engine_release(struct engine *engine)
{
    bool last = --engine->holders == 0;
    lock_release(&engine->lock);
    if (last) {
        work_free_spares(engine);
        meter_close(&engine->meter);
        cause_release(&engine->cause);
        free(engine);
    }
}

/* ---- Generations ---- */

void engine_restart(struct engine *engine, struct cause *cause)
{
    cause_release(&engine->cause);
    engine->cause = cause;
    engine->cause_reported = false;
    engine->transports[0] = NULL;
    engine->oversubscribed = roster_oversubscribed(engine->roster, engine->roster->rank);
    engine->halted = false;
    engine->state = ENGINE_HEALTHY;
}

void engine_use_transport(struct engine *engine, struct transport *transport)
{
    struct transport **end = engine->transports;
    while (*end)
        end++;
    end[0] = transport;
    end[1] = NULL;
}

void engine_reword_failure(struct engine *engine, const char *text)
{
    struct cause *cause = cause_create();
    if (!cause)
        return;
    text_copy(cause->text, sizeof cause->text, text);
    cause_release(&engine->cause);
    engine->cause = cause;
}

/* No thread needs a wake for this: a spinning one sees it, and a sleeping one does no harm. */
void engine_set_failing(struct engine *engine)
{
    if (engine->state == ENGINE_HEALTHY)
        engine->state = ENGINE_FAILING;
}

/* While Work is pending, some thread drives or soon will, so waking the driver is enough. */
void engine_set_failed(struct engine *engine, vb_status status, const char *cause)
{
    if (engine->state == ENGINE_FAILED)
        return;
    engine->status = status;
    text_copy(engine->cause->text, sizeof engine->cause->text, cause);
    engine->state = ENGINE_FAILED;
    loop_wake(&engine->loop);
}

/* The executor comes first, since its tasks read and write the transports' buffers. */
void engine_halt(struct engine *engine)
{
    if (engine->halted)
        return;
    engine->halted = true;
    exec_drain(engine->executor);
    links_stop(engine->links);
    for (struct transport **transport = engine->transports; *transport; transport++)
        (*transport)->ops->halt(*transport);
    device_sends_clear(&engine->device_sends);
}

/* ---- For operations ---- */

void engine_fail(struct engine *engine, vb_status status)
{
    error_prefix("%s", roster_name(engine->roster, engine->roster->rank).text);
    engine_report(engine, status);
}

struct memory_ref engine_alloc_scratch_of(struct engine *engine, enum memory_kind wanted,
                                          size_t bytes)
{
    struct memory_ref scratch;
    vb_status status = pool_scratch_alloc_of(engine->pool, wanted, bytes, &scratch);
    if (likely(status == VB_OK))
        return scratch;
    engine_fail(engine, status);
    return (struct memory_ref){0};
}

void *engine_alloc_scratch(struct engine *engine, size_t bytes)
{
    return engine_alloc_scratch_of(engine, MEMORY_HOST, bytes).at;
}

struct channel *engine_open_channel(struct engine *engine, int rank, uint64_t id)
{
    struct link *link = engine_is_healthy(engine) ? links_get(engine->links, rank) : NULL;
    if (!link)
        return NULL;
    struct channel *channel = NULL;
    vb_status status = link->transport->ops->channel_open(link, id, &channel);
    if (status != VB_OK)
        link_fault(link, status);
    return channel;
}
