/* What the pool's tests share. */
#pragma once

#include <criterion/criterion.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>

#include "mem/pool.h"

#define assert_ok(call) cr_assert_eq((call), VB_OK, "%s: %s", #call, vb_last_error())
#define assert_error_has(text)                                                                     \
    cr_assert(strstr(vb_last_error(), text), "no \"%s\" in: %s", text, vb_last_error())
#define assert_fails(call, status, text)                                                           \
    do {                                                                                           \
        cr_assert_eq((call), status, "%s: %s", #call, vb_last_error());                            \
        assert_error_has(text);                                                                    \
    } while (0)

/* A registrar with a memlock limit. A registration is a struct pool_span of what was attached. */
struct fake_device {
    size_t memlock; /* 0: none */
    atomic_size_t pinned, attempts;
    atomic_bool stall_next; /* that attach posts `stalled`, and waits for `resume` */
    sem_t stalled, resume;
};

struct pool_registrar fake_device_registrar(struct fake_device *device);
vb_status fake_device_install(struct fake_device *device, vb_pool *pool);

vb_pool *make_pool(size_t limit);
char *must_alloc(vb_pool *pool, size_t bytes);
struct pool_span must_find(vb_pool *pool, const void *ptr);
char *map_anonymous(size_t bytes);
bool remove_tree(const char *folder);
int count_descriptors(void);
int count_region_mappings(void);

static inline size_t random_below(uint64_t *state, size_t bound)
{
    *state = hash_mix(*state, 1);
    return (*state >> 8) % bound;
}
