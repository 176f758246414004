/* A part of the pool as a tensorflow.MemoryDump. Call these without the engine's lock. */
#pragma once

#include <stdatomic.h>

#include "mem/pool.h"
#include "stats/metrics_page.h"

#define DUMPS_ON_EXHAUSTION 8 /* of each part: the first ones are written */
#define DUMPS_ON_REQUEST 64   /* the last ones are kept */

/* Where a rank's dumps go. The counts start at 0. */
struct dump_folder {
    const char *path; /* empty: there is none */
    const struct member_identity *member;
    _Atomic uint64_t exhaustions[MEMORY_KIND_COUNT], requests;
    atomic_bool warned;
};

/* Release *data with free(). */
vb_status dump_encode(vb_pool *pool, void **data, size_t *bytes);
/* The file also names the member. */
vb_status dump_write(vb_pool *pool, const struct member_identity *member, const char *path);

/* This and dump_at_finalize write a file for the device pool too, if there is one. */
vb_status dump_on_request(struct dump_folder *folder, vb_pool *pool);
/* These do nothing without a folder, and warn of the first failure only. The first adds the file's
 * name to the last error. */
void dump_on_exhaustion(struct dump_folder *folder, vb_pool *part);
void dump_at_finalize(struct dump_folder *folder, vb_pool *pool);
