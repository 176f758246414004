/* The application's store. Other jobs may share it, so keys start with the job's id. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "bootstrap/store.h"

/* A callback says only that it failed. This near the deadline, that means that it timed out. */
#define TIMER_SLACK (100 * MILLISECOND)

struct callback_store {
    struct store store;
    const struct settings *settings;
    char key[SETTING_TEXT_MAX + 2 * STORE_KEY_MAX];
};

static struct callback_store *with_key(struct store *base, const char *key)
{
    struct callback_store *store = container_of(base, struct callback_store, store);
    snprintf(store->key, sizeof store->key, "verbena/%s/%s", store->settings->job_id, key);
    return store;
}

static vb_status callbacks_set(struct store *base, const char *key, struct blob value)
{
    struct callback_store *store = with_key(base, key);
    const struct bootstrap *application = &store->settings->bootstrap;
    int result = application->set(application->context, store->key, value.data, value.bytes);
    if (result)
        return FAIL(VB_ERR_SYSTEM, "the application's store returned %d for setting \"%s\"", result,
                    store->key);
    return VB_OK;
}

/* The timeout is never 0, which many stores take for none. */
static vb_status fetch(struct callback_store *store, int64_t deadline, struct blob buffer,
                       size_t *bytes)
{
    const struct bootstrap *application = &store->settings->bootstrap;
    int result = application->get(application->context, store->key, buffer.data, buffer.bytes,
                                  bytes, MAX(clock_ms_until(deadline), 1));
    if (result && clock_now() >= deadline - TIMER_SLACK)
        return VB_PENDING;
    if (result)
        return FAIL(VB_ERR_SYSTEM, "the application's store returned %d for getting \"%s\"", result,
                    store->key);
    if (*bytes > store_value_max(WORLD_SIZE_MAX))
        return FAIL(VB_ERR_SYSTEM, "the application's store gives \"%s\" a length of %zu bytes",
                    store->key, *bytes);
    return VB_OK;
}

static vb_status callbacks_get(struct store *base, const char *key, int64_t deadline,
                               struct blob *value)
{
    struct callback_store *store = with_key(base, key);
    for (size_t bytes = store_value_max(1);;) {
        struct blob buffer = {heap_resize(NULL, bytes, 1), bytes};
        if (!buffer.data)
            return VB_ERR_NOMEM;
        vb_status status = fetch(store, deadline, buffer, &bytes);
        if (status == VB_OK && bytes <= buffer.bytes) {
            *value = (struct blob){buffer.data, bytes};
            return VB_OK;
        }
        free(buffer.data);
        TRY(status);
    }
}

static vb_status callbacks_check(struct store *base, const char *key, bool *is_set)
{
    *is_set = fetch(with_key(base, key), clock_after_ms(10), (struct blob){&(uint8_t){0}, 1},
                    &(size_t){0}) == VB_OK;
    return VB_OK;
}

static void callbacks_close(struct store *base)
{
    free(container_of(base, struct callback_store, store));
}

vb_status store_open_callbacks(const struct settings *settings, struct store **store)
{
    static const struct store_ops ops = {callbacks_set, callbacks_get, callbacks_check,
                                         callbacks_close};
    struct callback_store *made = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    made->store.ops = &ops;
    made->settings = settings;
    *store = &made->store;
    return VB_OK;
}
