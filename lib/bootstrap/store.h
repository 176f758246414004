/* A store of keys and values that all ranks of a job can reach: the application's, or that of
 * torchrun's agent. A key is set once. */
#pragma once

#include "base/clock.h"
#include "bootstrap/blob.h"
#include "bootstrap/member_info.h"

#define STORE_KEY_MAX 64
/* Setting this one ends a rendezvous. */
#define STORE_ROSTER_KEY "roster"
/* How long a request that waits for no other rank may take, even past the join deadline. */
#define STORE_GRACE (2 * SECOND)

struct store;

struct store_ops {
    vb_status (*set)(struct store *store, const char *key, struct blob value);
    /* Waits for the key, or gives VB_PENDING at the deadline. The caller frees the data. */
    vb_status (*get)(struct store *store, const char *key, int64_t deadline, struct blob *value);
    vb_status (*check)(struct store *store, const char *key, bool *is_set);
    void (*close)(struct store *store);
};

struct store {
    const struct store_ops *ops;
};

/* Waits for the agent. `own` and `peer` are the two ends of the connection. */
vb_status store_open_agent(const struct settings *settings, int64_t deadline, struct store **store,
                           struct address *own, struct address *peer);
vb_status store_open_callbacks(const struct settings *settings, struct store **store);

/* The most that a value may hold: one member info for each of that many ranks. */
static inline size_t store_value_max(size_t ranks)
{
    return ranks * (MEMBER_INFO_BYTES_MAX + 64) + 4 * KIB;
}

/* "card/7" */
static inline struct short_text store_rank_key(const char *prefix, size_t rank)
{
    struct short_text key = {""};
    text_append(key.text, sizeof key.text, "%s%zu", prefix, rank);
    return key;
}
