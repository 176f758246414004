/* The pool without a session: growth, limits, errors, and its end. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/heap.h"
#include "tests/mem/helpers.h"

TestSuite(pool, .timeout = 120);

static const char *map_as_peer(struct pool_span region)
{
    const char *view = mmap(NULL, region.bytes, PROT_READ, MAP_SHARED, region.fd, 0);
    cr_assert_neq(view, MAP_FAILED);
    return view;
}

Test(pool, regions_double_from_2_mib)
{
    vb_pool *pool = make_pool(0);
    cr_assert_eq(pool_usage(pool).region_bytes, 0);
    static const size_t expected_mib[] = {2, 4, 4, 8, 8, 8, 8, 16};
    for (size_t i = 0; i < COUNT_OF(expected_mib); i++)
        cr_assert_eq(must_find(pool, must_alloc(pool, 2 * MIB)).bytes, expected_mib[i] * MIB);
    cr_assert_eq(pool_usage(pool).region_bytes, 30 * MIB);
    cr_assert_eq(pool_usage(pool).bytes_in_use, 16 * MIB);
    vb_pool_release(pool);
}

Test(pool, the_whole_limit_fits_after_everything_is_freed)
{
    static const size_t limits[] = {16 * MIB, 13 * MIB, 7 * MIB + 4097, 1000000, 1};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        vb_pool *pool = make_pool(limits[i]);
        void *held[64];
        size_t count = 0;
        while (vb_pool_alloc(pool, limits[i] / 20 + 1, &held[count]) == VB_OK)
            count++;
        cr_assert_gt(count, 0);
        while (count)
            assert_ok(vb_pool_free(pool, held[--count]));
        memset(must_alloc(pool, limits[i]), 1, limits[i]);
        cr_assert_eq(pool_usage(pool).region_bytes, round_up(limits[i], 256));
        vb_pool_release(pool);
    }
}

Test(pool, exhaustion_gives_the_figures_and_the_fix)
{
    vb_pool *pool = make_pool(8 * MIB);
    must_alloc(pool, MIB);
    assert_ok(vb_pool_free(pool, must_alloc(pool, 3 * MIB)));
    void *ptr = &ptr;
    assert_fails(vb_pool_alloc(pool, 7 * MIB, &ptr), VB_ERR_NOMEM, "VERBENA_POOL_LIMIT");
    assert_error_has(
        "7 MiB (1 MiB in use, 6 MiB in regions, limit 8 MiB, largest free chunk 4 MiB)");
    cr_assert_eq(ptr, &ptr);
    assert_ok(pool_scratch_alloc(pool, 7 * MIB, &ptr));
    vb_pool_release(pool);
}

Test(pool, absurd_sizes_are_refused_and_cost_no_region)
{
    static const size_t limits[] = {0, 8 * MIB, SIZE_MAX};
    static const size_t sizes[] = {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX / 2 + 1, (size_t)1 << 50};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        vb_pool *pool = make_pool(limits[i]);
        assert_ok(vb_pool_free(pool, must_alloc(pool, 1)));
        for (size_t j = 0; j < COUNT_OF(sizes); j++) {
            void *ptr;
            assert_fails(vb_pool_alloc(pool, sizes[j], &ptr), VB_ERR_NOMEM, "cannot allocate");
            assert_fails(pool_scratch_alloc(pool, sizes[j], &ptr), VB_ERR_NOMEM, "scratch");
        }
        cr_assert_eq(pool_usage(pool).region_bytes, 2 * MIB);
        vb_pool_release(pool);
    }
}

Test(pool, bad_arguments_say_what_is_wrong)
{
    vb_pool *pool = make_pool(0);
    char *first = must_alloc(pool, 1000), *second = must_alloc(pool, 1000);
    void *scratch;
    assert_ok(pool_scratch_alloc(pool, 1, &scratch));
    assert_fails(vb_pool_free(pool, first + 1), VB_ERR_INVALID, "inside the allocation");
    assert_fails(vb_pool_free(pool, first + 256), VB_ERR_INVALID, "256 bytes inside");
    assert_fails(vb_pool_free(pool, &scratch), VB_ERR_INVALID, "not an allocation of this pool");
    assert_fails(vb_pool_free(pool, scratch), VB_ERR_INVALID, "not an allocation of this pool");
    assert_ok(vb_pool_free(pool, first));
    assert_ok(vb_pool_free(pool, second));
    assert_fails(vb_pool_free(pool, first), VB_ERR_INVALID, "double free");
    assert_fails(vb_pool_free(pool, second), VB_ERR_INVALID, "double free");

    cr_assert_null(must_alloc(pool, 0));
    assert_ok(vb_pool_free(pool, NULL));
    pool_scratch_free(pool, NULL);
    assert_fails(vb_pool_alloc(pool, 1, NULL), VB_ERR_INVALID, "NULL");
    assert_fails(vb_pool_alloc(NULL, 1, &scratch), VB_ERR_INVALID, "NULL");
    assert_fails(vb_pool_free(NULL, first), VB_ERR_INVALID, "NULL");
    vb_pool_release(NULL);
    vb_pool_release(pool);
}

Test(pool, a_released_region_loses_its_pages_in_peers_too)
{
    vb_pool *pool = make_pool(4 * MIB);
    char *ptr = must_alloc(pool, 1);
    struct pool_span region = must_find(pool, ptr);
    const char *view = map_as_peer(region);
    *ptr = 7;
    assert_ok(vb_pool_free(pool, ptr));
    cr_assert(pool_has_region(pool, region.id));
    cr_assert_eq(*view, 7);

    cr_assert_gt(must_find(pool, must_alloc(pool, 4 * MIB)).id, region.id);
    cr_assert_not(pool_has_region(pool, region.id));
    unsigned char resident;
    cr_assert_eq(mincore((void *)view, 1, &resident), 0);
    cr_assert_eq(resident & 1, 0);
    vb_pool_release(pool);
}

Test(pool, the_end_leaves_contents_to_peers_and_nothing_else)
{
    int descriptors = count_descriptors();
    struct fake_device device = {0};
    vb_pool *pool = make_pool(0);
    assert_ok(fake_device_install(&device, pool));
    char *user = must_alloc(pool, 1), range[8];
    void *scratch;
    assert_ok(pool_scratch_alloc(pool, 1, &scratch));
    assert_ok(pool_register(pool, range, sizeof range));
    *user = *(char *)scratch = 7;
    const char *user_view = map_as_peer(must_find(pool, user));
    const char *scratch_view = map_as_peer(must_find(pool, scratch));

    pool_retain(pool);
    pool_retire(pool);
    vb_pool_release(pool);
    struct pool_span span;
    cr_assert_eq(device.pinned, 0);
    cr_assert_eq(pool_usage(pool).scratch_bytes, 0);
    cr_assert_not(pool_find(pool, scratch, 1, &span) || pool_find(pool, range, 1, &span));
    cr_assert_null(must_find(pool, user).registration);
    cr_assert_null(must_find(pool, must_alloc(pool, 3 * MIB)).registration);

    vb_pool_release(pool);
    cr_assert(*user_view == 7 && *scratch_view == 7);
    cr_assert_eq(count_region_mappings(), 2); /* the views */
    cr_assert_eq(count_descriptors(), descriptors);
}

Test(pool, scratch_stays_small)
{
    vb_pool *pool = make_pool(0);
    void *held[64] = {0};
    size_t sizes[64] = {0}, live = 0;
    assert_ok(pool_scratch_alloc(pool, 1, &held[0]));
    cr_assert_eq(pool_usage(pool).scratch_bytes, 2 * MIB);
    uint64_t state = 1;
    for (int step = 0; step < 100000; step++) {
        size_t i = random_below(&state, COUNT_OF(held));
        pool_scratch_free(pool, held[i]);
        live -= sizes[i];
        sizes[i] = 1 + random_below(&state, (size_t)256 << random_below(&state, 15));
        sizes[i] = MIN(sizes[i], 12 * MIB - live);
        live += sizes[i];
        if (pool_scratch_alloc(pool, sizes[i], &held[i]) != VB_OK || (uintptr_t)held[i] % 256)
            cr_assert_fail("step %d: %s", step, vb_last_error());
    }
    cr_assert_leq(pool_usage(pool).scratch_bytes, 30 * MIB);
    cr_assert_eq(pool_usage(pool).region_bytes, 0);
    vb_pool_release(pool);
}

Test(pool, a_steady_pattern_needs_no_heap_or_registration)
{
    struct fake_device device = {0};
    vb_pool *pool = make_pool(0);
    assert_ok(fake_device_install(&device, pool));
    uint64_t allocations = 0, attempts = 0;
    for (int round = 0; round < 5; round++) {
        if (round == 2) {
            allocations = heap_allocation_count();
            attempts = device.attempts;
        }
        void *user[500], *scratch[500];
        for (size_t i = 0; i < COUNT_OF(user); i++) {
            user[i] = must_alloc(pool, 1 + 30 * i);
            assert_ok(pool_scratch_alloc(pool, 30 * i, &scratch[i]));
        }
        for (size_t i = 0; i < COUNT_OF(user); i++) {
            assert_ok(vb_pool_free(pool, user[i * 7 % COUNT_OF(user)]));
            pool_scratch_free(pool, scratch[i]);
        }
    }
    cr_assert_eq(heap_allocation_count(), allocations);
    cr_assert_eq(device.attempts, attempts);
    vb_pool_release(pool);
}

static void assert_child_is_refused(vb_pool *pool, void *held)
{
    pid_t child = fork();
    if (child == 0) {
        void *ptr;
        struct pool_span span;
        bool refused = vb_pool_alloc(pool, 1, &ptr) == VB_ERR_INVALID &&
                       vb_pool_free(pool, held) == VB_ERR_INVALID &&
                       pool_scratch_alloc(pool, 1, &ptr) == VB_ERR_INVALID &&
                       pool_register(pool, &ptr, 1) == VB_ERR_INVALID &&
                       pool_deregister(pool, &ptr) == VB_ERR_INVALID &&
                       !pool_find(pool, held, 1, &span) && strstr(vb_last_error(), "forked");
        pool_retire(pool);
        vb_pool_release(pool);
        _exit(refused && (!held || *(char *)held == 7) ? 0 : 1);
    }
    int status;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert_eq(status, 0);
}

Test(pool, a_forked_child_is_refused_and_frees_nothing)
{
    /* Shared, so that a detach in the child would show. */
    struct fake_device *device =
        mmap(NULL, sizeof *device, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    vb_pool *pool = make_pool(0);
    assert_child_is_refused(pool, NULL);
    assert_ok(fake_device_install(device, pool));
    char *held = must_alloc(pool, 1);
    *held = 7;
    assert_child_is_refused(pool, held);
    cr_assert_eq(*held, 7);
    cr_assert_eq(device->pinned, 2 * MIB);
    assert_ok(vb_pool_free(pool, held));
    vb_pool_release(pool);
}
