/* Pinning through a registrar, and the user's registered ranges. */
#include <sys/mman.h>
#include <unistd.h>

#include "mem/pool_internal.h"
#include "tests/mem/helpers.h"

TestSuite(registrar, .timeout = 120);
TestSuite(ranges, .timeout = 120);

static void assert_attached(vb_pool *pool, const void *ptr)
{
    struct pool_span span = must_find(pool, ptr), *attached = span.registration;
    cr_assert(attached && attached->base == span.base && attached->bytes == span.bytes);
}

Test(registrar, attaches_all_present_memory_or_none)
{
    vb_pool *pool = make_pool(0);
    char *user = must_alloc(pool, 1), range[100];
    void *scratch;
    assert_ok(pool_scratch_alloc(pool, 1, &scratch));
    assert_ok(pool_register(pool, range, sizeof range));

    struct fake_device device = {.memlock = 4 * MIB};
    assert_fails(fake_device_install(&device, pool), VB_ERR_NOMEM, "ulimit -l");
    cr_assert_eq(device.pinned, 0);
    cr_assert_null(must_find(pool, user).registration);

    device.memlock = 0;
    assert_ok(fake_device_install(&device, pool));
    assert_fails(fake_device_install(&device, pool), VB_ERR_INVALID, "already");
    assert_attached(pool, user);
    assert_attached(pool, scratch);
    assert_attached(pool, range);
    assert_attached(pool, must_alloc(pool, 3 * MIB));
    vb_pool_release(pool);
    cr_assert_eq(device.pinned, 0);
}

Test(registrar, a_refused_region_shrinks_by_tenths)
{
    struct fake_device device = {.memlock = 1750 * KIB};
    vb_pool *pool = make_pool(0);
    assert_ok(fake_device_install(&device, pool));
    size_t bytes = must_find(pool, must_alloc(pool, 1)).bytes;
    cr_assert_eq(device.attempts, 3);
    cr_assert_float_eq((double)bytes, 2 * MIB * 0.81, 512);
    vb_pool_release(pool);
}

Test(registrar, its_refusal_reaches_the_user_and_leaks_nothing)
{
    int descriptors = count_descriptors();
    struct fake_device device = {.memlock = 64 * KIB};
    vb_pool *pool = make_pool(0);
    assert_ok(fake_device_install(&device, pool));
    void *ptr;
    assert_fails(vb_pool_alloc(pool, MIB, &ptr), VB_ERR_NOMEM, "pin 1048576 bytes; raise `ulimit");
    assert_fails(pool_scratch_alloc(pool, MIB, &ptr), VB_ERR_NOMEM, "ulimit -l");
    char *range = map_anonymous(MIB);
    assert_fails(pool_register(pool, range, MIB), VB_ERR_NOMEM, "ulimit -l");
    assert_fails(pool_deregister(pool, range), VB_ERR_INVALID, "not given to vb_register");
    cr_assert_eq(count_descriptors(), descriptors);
    cr_assert_eq(count_region_mappings(), 0);
    assert_attached(pool, must_alloc(pool, 64 * KIB));
    vb_pool_release(pool);
}

Test(registrar, free_regions_give_way_under_memlock)
{
    struct fake_device device = {.memlock = 4 * MIB};
    vb_pool *pool = make_pool(0);
    assert_ok(fake_device_install(&device, pool));
    assert_ok(vb_pool_free(pool, must_alloc(pool, 1)));
    assert_attached(pool, must_alloc(pool, 4 * MIB));
    vb_pool_release(pool);
}

Test(ranges, bad_ones_say_what_is_wrong)
{
    vb_pool *pool = make_pool(0);
    char *user = must_alloc(pool, 1000);
    size_t page = getpagesize();
    char *memory = map_anonymous(3 * page);
    munmap(memory + page, page);
    assert_fails(pool_register(pool, memory + 1, page), VB_ERR_INVALID, "not mapped");
    assert_fails(pool_register(pool, memory, 3 * page), VB_ERR_INVALID, "not mapped");
    assert_fails(pool_register(pool, memory, SIZE_MAX), VB_ERR_INVALID, "not mapped");
    assert_fails(pool_register(pool, NULL, 1), VB_ERR_INVALID, "NULL");
    assert_fails(pool_register(pool, memory, 0), VB_ERR_INVALID, "empty");
    assert_fails(pool_register(pool, user, 1000), VB_ERR_INVALID, "overlaps the pool");

    assert_ok(pool_register(pool, memory + 100, 100));
    assert_fails(pool_register(pool, memory + 100, 100), VB_ERR_INVALID, "overlaps the 100 bytes");
    assert_fails(pool_register(pool, memory, 101), VB_ERR_INVALID, "overlaps");
    assert_fails(pool_register(pool, memory + 199, 1), VB_ERR_INVALID, "overlaps");
    assert_fails(pool_register(pool, memory, page), VB_ERR_INVALID, "overlaps");
    assert_fails(pool_deregister(pool, memory + 101), VB_ERR_INVALID, "inside the range");
    assert_fails(pool_deregister(pool, user), VB_ERR_INVALID, "not given to vb_register");
    assert_fails(pool_deregister(pool, NULL), VB_ERR_INVALID, "not given to vb_register");
    assert_ok(pool_deregister(pool, memory + 100));
    assert_fails(pool_deregister(pool, memory + 100), VB_ERR_INVALID, "deregistered already");
    vb_pool_release(pool);
}

Test(ranges, thousands_may_touch_and_each_is_found_alone)
{
    enum { COUNT = 4000, BYTES = 100 };
    vb_pool *pool = make_pool(0);
    char *memory = map_anonymous((size_t)COUNT * BYTES);
    for (size_t i = 0; i < COUNT; i++)
        assert_ok(pool_register(pool, memory + i * 37 % COUNT * BYTES, BYTES));
    for (size_t i = 0; i < COUNT; i++) {
        char *base = memory + i * 101 % COUNT * BYTES;
        struct pool_span span;
        cr_assert(pool_find(pool, base + 1, BYTES - 1, &span));
        cr_assert(span.base == base && span.bytes == BYTES && !span.mappable);
        cr_assert_not(pool_find(pool, base + 1, BYTES, &span));
        cr_assert_not(pool_find(pool, base + 1, SIZE_MAX, &span));
        assert_ok(pool_deregister(pool, base));
        cr_assert_not(pool_find(pool, base, 1, &span));
    }
    vb_pool_release(pool);
}

Test(ranges, a_span_says_where_it_lies_and_whether_peers_can_map_it)
{
    vb_pool *pool = make_pool(0);
    char *user = must_alloc(pool, 1), own[100];
    void *scratch;
    assert_ok(pool_scratch_alloc(pool, 1, &scratch));
    assert_ok(pool_register(pool, own, sizeof own));
    const void *const places[] = {user, scratch, own};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        bool in_pool = places[i] != own;
        struct pool_span span = must_find(pool, places[i]);
        cr_assert_eq(span.memory, MEMORY_HOST);
        cr_assert_eq(span.origin, in_pool ? SPAN_REGION : SPAN_REGISTERED);
        cr_assert_eq(span.mappable, in_pool);
        cr_assert_eq(pool_find_region(pool, places[i], 1, &span), in_pool);
    }
    vb_pool_release(pool);
}

/* The nodes from the root to the gap just below a range: the most that finding it visits, and
 * about what inserting or removing it does. */
static size_t path_length(const vb_pool *pool, const char *base)
{
    size_t length = 0;
    for (const struct span_node *node = pool->spans.ranges.root; node; length++)
        node = (uintptr_t)base <= (uintptr_t)node->span.base ? node->lower : node->higher;
    return length;
}

/* Registers, finds and deregisters so many ranges. The i-th is at place (i * step) mod count. */
static size_t count_visits(size_t count, size_t step, size_t bytes)
{
    vb_pool *pool = make_pool(0);
    char *memory = map_anonymous(count * bytes);
    size_t visits = 0;
    for (int phase = 0; phase < 3; phase++) {
        for (size_t i = 0; i < count; i++) {
            char *base = memory + i * step % count * bytes;
            struct pool_span span;
            visits += path_length(pool, base);
            bool worked = phase == 0   ? pool_register(pool, base, bytes) == VB_OK
                          : phase == 1 ? pool_find(pool, base, bytes, &span) && span.base == base
                                       : pool_deregister(pool, base) == VB_OK;
            if (!worked)
                cr_assert_fail("phase %d, range %zu: %s", phase, i, vb_last_error());
        }
    }
    cr_assert_null(pool->spans.ranges.root);
    vb_pool_release(pool);
    munmap(memory, count * bytes);
    return visits;
}

/* A logarithmic cost for each gives 10 * log(100,000) / log(10,000) = 12.5, and a linear one 100.
 * The tree's shape depends on the addresses, so the bound leaves room for chance. */
Test(ranges, ten_times_as_many_cost_about_ten_times_as_much)
{
    static const struct {
        const char *order;
        size_t step, bytes;
    } cases[] = {{"upwards", 1, 4096}, {"downwards", 99999, 64}, {"scattered", 7919, 100}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        size_t few = count_visits(10000, cases[i].step, cases[i].bytes);
        size_t many = count_visits(100000, cases[i].step, cases[i].bytes);
        cr_assert_leq(many, 20 * few, "%s: %zu visits against %zu", cases[i].order, many, few);
    }
}
