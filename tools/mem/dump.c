#include "tools/mem/dump.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/printable.h"
#include "base/text.h"
#include "proto/dump_origin.pb-c.h"

#define FILE_MAX (128 * MIB) /* some three million chunks */
#define NAME_SHOWN_MAX 128
#define BYTES_MAX (INT64_C(1) << 60)
/* A real dump unpacks to under 20 times its size. Junk can take far more. */
#define UNPACKED_PER_BYTE 24
#define UNPACKED_MAX GIB
#define MALLOC_OVERHEAD 16

/* ---- Reading ---- */

static vb_status refuse_size(void)
{
    return FAIL(VB_ERR_INVALID, "it is larger than %s, the most that this command reads",
                text_bytes(FILE_MAX).text);
}

/* A pipe has no size, so the buffer has room for the most; only what is read gets pages. */
static vb_status read_all(FILE *file, ProtobufCBinaryData *contents)
{
    struct stat facts;
    if (fstat(fileno(file), &facts) == 0 && (size_t)facts.st_size > FILE_MAX)
        return refuse_size();
    if (!(contents->data = heap_resize(NULL, FILE_MAX + 1, 1)))
        return VB_ERR_NOMEM;
    contents->len = fread(contents->data, 1, FILE_MAX + 1, file);
    if (ferror(file))
        return FAIL(VB_ERR_SYSTEM, "cannot read it: %m");
    return contents->len > FILE_MAX ? refuse_size() : VB_OK;
}

static void *allocate_within(void *budget, size_t bytes)
{
    size_t *left = budget;
    if (bytes + MALLOC_OVERHEAD > *left)
        return NULL;
    *left -= bytes + MALLOC_OVERHEAD;
    return malloc(bytes);
}

static void release(void *budget, void *memory)
{
    free(memory);
}

static vb_status unpack(ProtobufCBinaryData contents, Tensorflow__MemoryDump **message)
{
    if (!contents.len)
        return FAIL(VB_ERR_INVALID, "it is empty");
    size_t budget = MIN(MIB + UNPACKED_PER_BYTE * contents.len, UNPACKED_MAX);
    ProtobufCAllocator allocator = {allocate_within, release, &budget};
    *message = tensorflow__memory_dump__unpack(&allocator, contents.len, contents.data);
    /* The statistics come last, so a file that is cut between two fields lacks them. */
    if (!*message || !(*message)->stats || !((*message)->n_bin_summary + (*message)->n_chunk))
        return FAIL(VB_ERR_INVALID, "it is cut short, or is not a binary tensorflow.MemoryDump");
    return VB_OK;
}

/* To a MemoryDump it is an unknown field, whose data starts with its length. */
static void find_origin(struct mem_dump *dump)
{
    const ProtobufCMessage *message = &dump->message->base;
    for (size_t i = 0; i < message->n_unknown_fields && !dump->origin.is_known; i++) {
        const ProtobufCMessageUnknownField *field = &message->unknown_fields[i];
        if (field->tag != verbena__dump_preface__descriptor.fields[0].id ||
            field->wire_type != PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)
            continue;
        size_t frame = 1;
        while (field->data[frame - 1] >= 0x80)
            frame++;
        Verbena__DumpOrigin *origin =
            verbena__dump_origin__unpack(NULL, field->len - frame, field->data + frame);
        if (!origin)
            continue;
        dump->origin = (struct mem_origin){true, origin->member, origin->generation, origin->rank};
        printable_copy(dump->origin.host, sizeof dump->origin.host, origin->host);
        verbena__dump_origin__free_unpacked(origin, NULL);
    }
}

struct mem_owner_text mem_describe_owner(const struct mem_origin *origin)
{
    struct mem_owner_text owner = {""};
    if (origin->rank < 0)
        text_append(owner.text, sizeof owner.text, "no rank yet, on %s", origin->host);
    else
        text_append(owner.text, sizeof owner.text, "rank %d on %s, in generation %" PRIu64,
                    origin->rank, origin->host, origin->generation);
    text_append(owner.text, sizeof owner.text, " (member %016" PRIx64 ")", origin->member);
    return owner;
}

/* ---- Checking ---- */

static bool is_size(int64_t bytes)
{
    return bytes >= 0 && bytes <= BYTES_MAX;
}

static vb_status check_sizes(const Tensorflow__MemoryDump *message)
{
    int64_t total = 0;
    for (size_t i = 0; i < message->n_chunk; i++) {
        const Tensorflow__MemChunk *chunk = message->chunk[i];
        if (chunk->size <= 0 || chunk->size > BYTES_MAX - total ||
            chunk->address > UINT64_MAX - chunk->size ||
            (chunk->in_use && (chunk->requested_size < 0 || chunk->requested_size > chunk->size)))
            return FAIL(VB_ERR_INVALID, "it is damaged: chunk %zu has an impossible size", i + 1);
        total += chunk->size;
    }
    for (size_t i = 0; i < message->n_snap_shot; i++)
        if (!is_size(message->snap_shot[i]->size))
            return FAIL(VB_ERR_INVALID, "it is damaged: snapshot %zu has an impossible size",
                        i + 1);
    const Tensorflow__MemAllocatorStats *stats = message->stats;
    if (stats->num_allocs < 0 || !is_size(stats->peak_bytes_in_use) ||
        !is_size(stats->largest_alloc_size))
        return FAIL(VB_ERR_INVALID, "it is damaged: its statistics are impossible");
    return VB_OK;
}

static void clean_name(char *name)
{
    if (*name) /* an empty one is protobuf-c's constant */
        printable_copy(name, NAME_SHOWN_MAX, name);
}

/* ---- Summing up ---- */

static void count(struct mem_tally *tally, const Tensorflow__MemChunk *chunk)
{
    tally->chunks++;
    tally->bytes += chunk->size;
}

static void count_chunks(struct mem_dump *dump)
{
    for (size_t i = 0; i < dump->message->n_chunk; i++) {
        const Tensorflow__MemChunk *chunk = dump->message->chunk[i];
        unsigned bin = bin_of(MAX((size_t)chunk->size, CHUNK_GRANULE));
        count(chunk->in_use ? &dump->used : &dump->free, chunk);
        count(chunk->in_use ? &dump->used_by_bin[bin] : &dump->free_by_bin[bin], chunk);
        if (mem_is_held(chunk))
            count(&dump->held, chunk);
        if (chunk->in_use)
            dump->requested_bytes += chunk->requested_size;
        else
            dump->largest_free = MAX(dump->largest_free, (size_t)chunk->size);
    }
    if (dump->free.bytes)
        dump->fragmentation =
            (double)(dump->free.bytes - dump->largest_free) / (double)dump->free.bytes;
}

static int compare_regions(const void *one, const void *other)
{
    const struct mem_region *a = one, *b = other;
    return COMPARE(a->chunks[0]->address, b->chunks[0]->address);
}

static vb_status find_regions(struct mem_dump *dump)
{
    Tensorflow__MemChunk **chunks = dump->message->chunk;
    if (!(dump->regions = heap_calloc(dump->message->n_chunk, sizeof *dump->regions)))
        return VB_ERR_NOMEM;
    for (size_t i = 0; i < dump->message->n_chunk; i++) {
        if (!i || chunks[i]->address != chunks[i - 1]->address + chunks[i - 1]->size)
            dump->regions[dump->region_count++].chunks = &chunks[i];
        struct mem_region *region = &dump->regions[dump->region_count - 1];
        region->chunk_count++;
        region->bytes += chunks[i]->size;
        region->bytes_in_use += chunks[i]->in_use ? chunks[i]->size : 0;
    }
    qsort(dump->regions, dump->region_count, sizeof *dump->regions, compare_regions);
    return VB_OK;
}

static int compare_names(const void *one, const void *other)
{
    const struct mem_holder *a = one, *b = other;
    return strcmp(a->name, b->name);
}

static int compare_holdings(const void *one, const void *other)
{
    const struct mem_holder *a = one, *b = other;
    return COMPARE(b->used.bytes, a->used.bytes) ?: compare_names(a, b);
}

static vb_status find_holders(struct mem_dump *dump)
{
    struct mem_holder *holders = dump->holders = heap_calloc(dump->used.chunks, sizeof *holders);
    if (!holders)
        return VB_ERR_NOMEM;
    for (size_t i = 0, used = 0; i < dump->message->n_chunk; i++) {
        const Tensorflow__MemChunk *chunk = dump->message->chunk[i];
        if (chunk->in_use)
            holders[used++] = (struct mem_holder){
                chunk->op_name, {1, chunk->size}, chunk->step_id, chunk->step_id};
    }
    qsort(holders, dump->used.chunks, sizeof *holders, compare_names);
    for (size_t i = 0; i < dump->used.chunks; i++) {
        struct mem_holder *last = dump->holder_count ? &holders[dump->holder_count - 1] : NULL;
        if (!last || compare_names(last, &holders[i]) != 0) {
            holders[dump->holder_count++] = holders[i];
            continue;
        }
        last->used.chunks++;
        last->used.bytes += holders[i].used.bytes;
        last->first_step = MIN(last->first_step, holders[i].first_step);
        last->last_step = MAX(last->last_step, holders[i].last_step);
    }
    qsort(holders, dump->holder_count, sizeof *holders, compare_holdings);
    return VB_OK;
}

vb_status mem_dump_load(const char *path, struct mem_dump *dump)
{
    *dump = (struct mem_dump){0};
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL(VB_ERR_SYSTEM, "cannot open it: %m");
    ProtobufCBinaryData contents = {0};
    vb_status status = read_all(file, &contents);
    fclose(file);
    if (status == VB_OK)
        status = unpack(contents, &dump->message);
    free(contents.data);
    TRY(status);

    TRY(check_sizes(dump->message));
    clean_name(dump->message->allocator_name);
    for (size_t i = 0; i < dump->message->n_chunk; i++)
        clean_name(dump->message->chunk[i]->op_name);
    find_origin(dump);
    count_chunks(dump);
    TRY(find_regions(dump));
    return find_holders(dump);
}

void mem_dump_free(struct mem_dump *dump)
{
    tensorflow__memory_dump__free_unpacked(dump->message, NULL);
    free(dump->regions);
    free(dump->holders);
}
