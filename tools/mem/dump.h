/* A memory dump, read, checked and summed up. */
#pragma once

#include "mem/bins.h"
#include "proto/tensorflow/bfc_memory_map.pb-c.h"

struct mem_tally {
    size_t chunks, bytes;
};

/* A run of chunks, each of which starts where the last ends. */
struct mem_region {
    Tensorflow__MemChunk **chunks;
    size_t chunk_count, bytes, bytes_in_use;
};

/* The chunks in use that share a name. */
struct mem_holder {
    const char *name;
    struct mem_tally used;
    uint64_t first_step, last_step;
};

/* Whose pool it is. A released library, vb_get_memory_dump and TensorFlow do not say. */
struct mem_origin {
    bool is_known;
    uint64_t member, generation;
    int rank; /* -1 if it had none yet */
    char host[72];
};

struct mem_dump {
    struct mem_origin origin;
    Tensorflow__MemoryDump *message; /* its names are printable, and its sizes sane */
    struct mem_region *regions;      /* by address */
    struct mem_holder *holders;      /* the largest first */
    size_t region_count, holder_count;

    struct mem_tally used, free, held; /* held chunks count as free too */
    struct mem_tally used_by_bin[BIN_COUNT], free_by_bin[BIN_COUNT];
    size_t requested_bytes, largest_free;
    double fragmentation;
};

/* mem_dump_free is safe after a failure. */
vb_status mem_dump_load(const char *path, struct mem_dump *dump);
void mem_dump_free(struct mem_dump *dump);

/* Such as "rank 3 on node1, in generation 0". */
struct mem_owner_text {
    char text[160];
};
struct mem_owner_text mem_describe_owner(const struct mem_origin *origin);

static inline const char *mem_shown_name(const char *name)
{
    return *name ? name : "(unnamed)";
}

static inline bool mem_is_held(const Tensorflow__MemChunk *chunk)
{
    return !chunk->in_use && chunk->freed_at_count;
}
