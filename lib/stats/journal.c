#include "stats/journal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/printable.h"
#include "base/text.h"
#include "stats/format.h"

#define PIECE_BYTES (256 * KIB)
/* Of a longer step, the API gets the start. The file gets it all. */
#define KEPT_BYTES (16 * MIB)
#define CHAPTER_BYTES_MAX (KEPT_BYTES + 2 * PIECE_BYTES)

#define HEADER_MAX (SETTING_TEXT_MAX + 512)
#define FRAME_MAX 11 /* a tag and a length */

/* ---- Pieces ---- */

/* All of a piece but its nodes. */
struct preamble {
    size_t length;
    uint8_t bytes[FRAME_MAX + HEADER_MAX + 256];
};

/* Starts field 1 of a StepStats or a RunMetadata, so that bytes packed earlier can follow. */
static size_t pack_frame(uint8_t *frame, size_t length)
{
    uint8_t *at = frame;
    for (*at++ = STATS_PIECE_TAG; length >= 0x80; length >>= 7)
        *at++ = length | 0x80;
    *at++ = length;
    return at - frame;
}

static void describe_piece(const struct journal *journal, const struct chapter *chapter,
                           uint64_t dropped, char header[HEADER_MAX])
{
    const struct standing *place = &chapter->place;
    snprintf(header, HEADER_MAX,
             "piece(format=%d, run=%016" PRIx64 ", generation=%" PRIu64
             ", rank=%d, ranks=%d, dropped=%" PRIu64 ", begin=%" PRId64,
             STATS_FORMAT, place->run, place->generation, place->rank, place->ranks, dropped,
             chapter->begin);
    if (chapter->step.marked)
        text_append(header, HEADER_MAX, ", step=%" PRIu64, chapter->step.number);
    if (chapter->end)
        text_append(header, HEADER_MAX, ", end=%" PRId64, chapter->end);
    text_append(header, HEADER_MAX, ", host=%s, job=%s)", journal->host, journal->job);
}

static void pack_preamble(const struct journal *journal, const struct chapter *chapter,
                          uint64_t dropped, size_t node_bytes, struct preamble *preamble)
{
    char name[32], header[HEADER_MAX];
    snprintf(name, sizeof name, STATS_DEVICE_PREFIX "%016" PRIx64, journal->member);
    describe_piece(journal, chapter, dropped, header);

    Tensorflow__DeviceStepStats__ThreadNamesEntry threads[THREAD_COUNT], *entries[THREAD_COUNT];
    Tensorflow__DeviceStepStats device = TENSORFLOW__DEVICE_STEP_STATS__INIT;
    device.device = name;
    device.thread_names = entries;
    for_each_bit (thread, journal->threads | 1U << THREAD_HEADER) {
        tensorflow__device_step_stats__thread_names_entry__init(&threads[thread]);
        threads[thread].key = thread;
        threads[thread].value =
            thread == THREAD_HEADER ? header : (char *)stats_thread_names[thread];
        entries[device.n_thread_names++] = &threads[thread];
    }
    size_t frame = pack_frame(preamble->bytes,
                              tensorflow__device_step_stats__get_packed_size(&device) + node_bytes);
    preamble->length =
        frame + tensorflow__device_step_stats__pack(&device, preamble->bytes + frame);
}

static void write_piece(struct journal *journal)
{
    struct chapter *chapter = &journal->current;
    size_t bytes = chapter->bytes - journal->piece_start;
    bool has_news = bytes || chapter->end || journal->piece_dropped;
    if (!has_news || !chapter->place.ranks)
        return;
    if (journal->archive.fd >= 0) {
        struct preamble preamble;
        pack_preamble(journal, chapter, journal->piece_dropped, bytes, &preamble);
        struct iovec parts[] = {{preamble.bytes, preamble.length},
                                {bytes ? chapter->nodes + journal->piece_start : NULL, bytes}};
        archive_append(&journal->archive, parts, COUNT_OF(parts));
    }
    if (!chapter->step.marked || chapter->bytes > KEPT_BYTES) {
        chapter->bytes = journal->piece_start;
        chapter->missing += journal->piece_nodes;
    }
    journal->piece_start = chapter->bytes;
    journal->piece_nodes = journal->piece_dropped = 0;
}

void journal_flush(struct journal *journal)
{
    if (!journal->current.step.marked)
        write_piece(journal);
}

/* Forgets the current chapter's nodes. */
static void start_chapter(struct journal *journal, struct step_mark step, uint64_t ticks)
{
    struct chapter *chapter = &journal->current;
    chapter->step = step;
    chapter->begin = tick_scale_time(&journal->scale, ticks);
    chapter->end = 0;
    chapter->missing = chapter->bytes = 0;
    journal->piece_start = journal->piece_nodes = journal->piece_dropped = 0;
}

/* ---- Nodes ---- */

void journal_count_dropped(struct journal *journal, uint64_t records)
{
    journal->piece_dropped += records;
    journal->current.missing += records;
    if (records && !journal->warned) {
        journal->warned = true;
        log_warn("step statistics cannot be written as fast as they come, so some are dropped; "
                 "put VERBENA_STEP_STATS on a faster disk, or set VERBENA_TIMELINE_STEP");
    }
}

/* Where the next node goes, or NULL if it is dropped. */
static uint8_t *find_room(struct journal *journal)
{
    struct chapter *chapter = &journal->current;
    if (chapter->bytes + NODE_BYTES_MAX > chapter->capacity) {
        size_t capacity = MIN(2 * MAX(chapter->capacity, NODE_BYTES_MAX), CHAPTER_BYTES_MAX);
        uint8_t *nodes =
            capacity > chapter->capacity ? heap_resize(chapter->nodes, capacity, 1) : NULL;
        if (!nodes) {
            journal_count_dropped(journal, 1);
            return NULL;
        }
        chapter->nodes = nodes;
        chapter->capacity = capacity;
    }
    journal->piece_nodes++;
    return chapter->nodes + chapter->bytes;
}

static void add_node(struct journal *journal, const struct record *record)
{
    struct chapter *chapter = &journal->current;
    /* Work from before the first step may end in it. */
    uint8_t *room = record->step.marked || !journal->marks_steps ? find_room(journal) : NULL;
    if (room)
        chapter->bytes += node_pack(record, &journal->scale, ++journal->serial, room);
    if (chapter->bytes - journal->piece_start >= PIECE_BYTES)
        write_piece(journal);
}

static void read_meters(struct journal *journal, const struct record *record)
{
    if (!(journal->threads & 1U << THREAD_COUNTERS))
        return;
    char changes[NODE_ATTRIBUTES_MAX];
    meters_read(&journal->meters, &record->counters, changes, sizeof changes);
    uint8_t *room = record->kind == RECORD_END ? find_room(journal) : NULL;
    if (room)
        journal->current.bytes += node_pack_counters(&journal->opening, record, changes,
                                                     &journal->scale, ++journal->serial, room);
    journal->opening = *record;
}

/* ---- Steps and places ---- */

static void move(struct journal *journal, const struct standing *place)
{
    struct chapter *chapter = &journal->current;
    if (place->generation != chapter->place.generation)
        write_piece(journal);
    chapter->begin += place->clock_offset - journal->scale.offset;
    journal->scale.offset = place->clock_offset;
    chapter->place = *place;
}

static void end_step(struct journal *journal, const struct record *record)
{
    struct chapter *chapter = &journal->current, spare = journal->last;
    chapter->end = MAX(chapter->begin, tick_scale_time(&journal->scale, record->ticks));
    write_piece(journal);
    journal->last = *chapter;
    chapter->nodes = spare.nodes;
    chapter->capacity = spare.capacity;
    start_chapter(journal, (struct step_mark){0}, record->ticks);
}

void journal_take(struct journal *journal, const struct record *record)
{
    switch (record->kind) {
    case RECORD_PLACE:
        move(journal, &record->place);
        break;
    case RECORD_RESTART:
        journal->marks_steps = true;
        archive_clear(&journal->archive);
        start_chapter(journal, (struct step_mark){0}, record->ticks);
        break;
    case RECORD_BEGIN:
        write_piece(journal);
        start_chapter(journal, record->step, record->ticks);
        read_meters(journal, record);
        break;
    case RECORD_END:
        read_meters(journal, record);
        if (journal->current.step.marked)
            end_step(journal, record);
        break;
    default:
        add_node(journal, record);
    }
}

vb_status journal_last_step(const struct journal *journal, vb_stats_message message, void **data,
                            size_t *bytes)
{
    const struct chapter *step = &journal->last;
    if (!step->end)
        return FAIL(VB_ERR_INVALID, "no recorded step has ended yet; mark one with vb_step_begin "
                                    "and vb_step_end");
    struct preamble preamble;
    pack_preamble(journal, step, step->missing, step->bytes, &preamble);

    Tensorflow__SessionMetadata session = TENSORFLOW__SESSION_METADATA__INIT;
    Tensorflow__RunMetadata run = TENSORFLOW__RUN_METADATA__INIT;
    session.name = (char *)journal->job;
    session.version = journal->job_version;
    run.session_metadata = &session;

    size_t step_bytes = preamble.length + step->bytes;
    uint8_t *packed =
        heap_calloc(FRAME_MAX + step_bytes + tensorflow__run_metadata__get_packed_size(&run), 1);
    if (!packed)
        return VB_ERR_NOMEM;
    uint8_t *at = packed;
    if (message == VB_STATS_RUN_METADATA)
        at += pack_frame(at, step_bytes);
    at = mempcpy(at, preamble.bytes, preamble.length);
    if (step->bytes)
        at = mempcpy(at, step->nodes, step->bytes);
    if (message == VB_STATS_RUN_METADATA)
        at += tensorflow__run_metadata__pack(&run, at);
    *data = packed;
    *bytes = at - packed;
    return VB_OK;
}

vb_status journal_open(struct journal *journal, const struct settings *settings, uint64_t member,
                       unsigned threads, const char *port_folders)
{
    journal->member = member;
    journal->threads = threads;
    journal->job_version = settings->job_version;
    printable_copy(journal->job, sizeof journal->job, settings->job_id);
    gethostname(journal->host, sizeof journal->host);
    printable_copy(journal->host, sizeof journal->host, journal->host);

    tick_scale_init(&journal->scale);
    journal->opening.ticks = journal->scale.first.ticks;
    start_chapter(journal, (struct step_mark){0}, journal->opening.ticks);
    TRY(archive_open(&journal->archive, settings->step_stats, member));
    return threads & 1U << THREAD_COUNTERS ? meters_open(&journal->meters, port_folders) : VB_OK;
}

void journal_close(struct journal *journal)
{
    write_piece(journal);
    archive_close(&journal->archive);
    meters_close(&journal->meters);
    free(journal->current.nodes);
    free(journal->last.nodes);
}
