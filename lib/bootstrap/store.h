/* Keys and values that all ranks of a job can reach. A key is set once. */
#pragma once

#include "base/clock.h"
#include "bootstrap/rendezvous.h"
#include "proto/store.pb-c.h"

#define STORE_KEY_MAX 64
/* Setting this one ends a rendezvous. */
#define STORE_ROSTER_KEY "roster"
/* How long a request that waits for no other rank may take, even past the join deadline. */
#define STORE_GRACE (2 * SECOND)

struct store;

struct store_ops {
    vb_status (*set)(struct store *store, const char *key, struct blob value, int64_t deadline);
    /* Waits for the key, or gives VB_PENDING at the deadline. The caller frees the data. */
    vb_status (*get)(struct store *store, const char *key, int64_t deadline, struct blob *value);
    /* Tells for the first *surveyed ranks, which are all unless time runs out, whether the key made
     * of the prefix and the rank is set. */
    vb_status (*survey)(struct store *store, const char *prefix, bool *present, size_t *surveyed);
    /* Ends every rank's wait with this failure. NULL where the store cannot. */
    void (*abandon)(struct store *store, Verbena__Failure *failure);
    void (*close)(struct store *store);
};

struct store {
    const struct store_ops *ops;
};

/* Waits for the built-in store, and claims this rank there. `own` and `peer` are the two ends of
 * the connection. */
vb_status store_open_tcp(const struct settings *settings, int64_t deadline, struct store **store,
                         struct address *own, struct address *peer);
/* The same for the store of torchrun's agent. */
vb_status store_open_agent(const struct settings *settings, int64_t deadline, struct store **store,
                           struct address *own, struct address *peer);
vb_status store_open_callbacks(const struct settings *settings, struct store **store);

/* The most that a value may hold: one member info for each of that many ranks. */
static inline size_t store_value_max(size_t ranks)
{
    return ranks * (MEMBER_INFO_BYTES_MAX + 64) + 4 * KIB;
}

/* "member info/7" */
static inline struct short_text store_rank_key(const char *prefix, size_t rank)
{
    struct short_text key = {""};
    text_append(key.text, sizeof key.text, "%s%zu", prefix, rank);
    return key;
}
