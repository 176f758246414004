/* The pool under calls from several threads. */
#include <pthread.h>

#include "tests/mem/helpers.h"

TestSuite(threads, .timeout = 120);

static vb_pool *pool;
static struct fake_device device;
static char contested[64];

/* Each thread gives NULL for success. */
static void assert_joins(pthread_t thread)
{
    void *failure;
    pthread_join(thread, &failure);
    cr_assert_null(failure, "%s", (char *)failure);
}

static void *allocate(void *unused)
{
    void *ptr;
    return vb_pool_alloc(pool, 8 * MIB, &ptr) == VB_OK ? NULL : "no allocation";
}

static void *allocate_scratch(void *unused)
{
    void *ptr;
    return pool_scratch_alloc(pool, 8 * MIB, &ptr) == VB_OK ? NULL : "no scratch";
}

static void *register_contested(void *unused)
{
    return pool_register(pool, contested, 64) == VB_ERR_INVALID ? NULL : "registered twice";
}

/* A call that waited for the stalled thread would never return. */
Test(threads, nothing_waits_for_another_threads_registration)
{
    void *(*const slow_calls[])(void *) = {allocate, allocate_scratch, register_contested};
    for (size_t i = 0; i < COUNT_OF(slow_calls); i++) {
        pool = make_pool(0);
        assert_ok(fake_device_install(&device, pool));
        char *user = must_alloc(pool, 1);
        device.stall_next = true;
        pthread_t thread;
        pthread_create(&thread, NULL, slow_calls[i], NULL);
        sem_wait(&device.stalled);

        void *scratch;
        assert_ok(pool_scratch_alloc(pool, MIB, &scratch));
        cr_assert(pool_has_region(pool, must_find(pool, scratch).id));
        pool_scratch_free(pool, scratch);
        assert_ok(vb_pool_free(pool, user));
        must_alloc(pool, 1);
        cr_assert_eq(pool_usage(pool).bytes_in_use, 256);
        assert_ok(pool_register(pool, contested, 64));

        sem_post(&device.resume);
        assert_joins(thread);
        vb_pool_release(pool);
        cr_assert_eq(device.pinned, 0);
    }
}

static void *set_registrar(void *registrar)
{
    return pool_set_registrar(pool, registrar) == VB_OK ? NULL : "no registrar";
}

Test(threads, memory_added_while_a_registrar_is_being_set_is_attached_too)
{
    pool = make_pool(0);
    char *user = must_alloc(pool, 1), removed[64];
    assert_ok(pool_register(pool, removed, sizeof removed));
    struct pool_registrar registrar = fake_device_registrar(&device);
    device.stall_next = true;
    pthread_t thread;
    pthread_create(&thread, NULL, set_registrar, &registrar);
    sem_wait(&device.stalled);

    void *scratch;
    assert_ok(pool_scratch_alloc(pool, MIB, &scratch));
    assert_ok(pool_register(pool, contested, sizeof contested));
    assert_ok(pool_deregister(pool, removed));

    sem_post(&device.resume);
    assert_joins(thread);
    cr_assert_eq(device.attempts, 3);
    cr_assert_not_null(must_find(pool, user).registration);
    cr_assert_not_null(must_find(pool, scratch).registration);
    cr_assert_not_null(must_find(pool, contested).registration);
    vb_pool_release(pool);
    cr_assert_eq(device.pinned, 0);
}

/* Under a tight limit, so that regions come and go. */
static void *churn(void *seed)
{
    uint64_t state = (uintptr_t)seed;
    char own[16], mark = (char)state;
    for (int step = 0; step < 1500; step++) {
        size_t bytes = 1 + random_below(&state, (size_t)256 << random_below(&state, 16));
        bool scratch = step % 2;
        void *ptr;
        vb_status status =
            scratch ? pool_scratch_alloc(pool, bytes, &ptr) : vb_pool_alloc(pool, bytes, &ptr);
        if (status == VB_ERR_NOMEM && !scratch)
            continue;
        struct pool_span span;
        if (status != VB_OK || !pool_find(pool, ptr, bytes, &span) || !span.registration)
            return "no registered allocation";
        volatile char *data = ptr;
        data[0] = data[bytes - 1] = mark;
        if (pool_register(pool, own, sizeof own) != VB_OK || pool_deregister(pool, own) != VB_OK)
            return "no range";
        if (data[0] != mark || data[bytes - 1] != mark)
            return "two threads hold one chunk";
        if (pool_usage(pool).region_bytes > 9 * MIB)
            return "over the limit";
        if (scratch)
            pool_scratch_free(pool, ptr);
        else if (vb_pool_free(pool, ptr) != VB_OK)
            return "no free";
    }
    return NULL;
}

Test(threads, all_calls_at_once)
{
    int descriptors = count_descriptors();
    pool = make_pool(9 * MIB);
    assert_ok(fake_device_install(&device, pool));
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_create(&threads[i], NULL, churn, (void *)(i + 1));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_joins(threads[i]);
    cr_assert_eq(pool_usage(pool).bytes_in_use, 0);
    must_alloc(pool, 9 * MIB);
    vb_pool_release(pool);
    cr_assert_eq(device.pinned, 0);
    cr_assert_eq(count_descriptors(), descriptors);
    cr_assert_eq(count_region_mappings(), 0);
}
