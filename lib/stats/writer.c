#include "stats/writer.h"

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
#define SECTION_BYTES_MAX (KEPT_BYTES + 2 * PIECE_BYTES)

/* A rank's share of the limit. Each half of it must hold several pieces of the largest node. */
#define SHARE_BYTES_MIN (64 * KIB)
#define PIECES_IN_SHARE_MIN 8

#define HEADER_MAX (SETTING_TEXT_MAX + 512 + STATS_RAILS_MAX * 144)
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

static void describe_rails(const struct stats_writer *writer, char header[HEADER_MAX])
{
    for (int i = 0; i < STATS_RAILS_MAX && writer->rails[i].name[0]; i++) {
        const struct rail_metrics *now = &writer->rails[i], *before = &writer->rails_written[i];
        text_append(header, HEADER_MAX, ", " STATS_RAIL_PREFIX "%s=%s/%" PRIu64 "/%" PRIu64,
                    now->name, rail_state_name(now->state), now->sent_bytes - before->sent_bytes,
                    now->failures - before->failures);
    }
}

static void describe_piece(const struct stats_writer *writer, const struct section *section,
                           uint64_t dropped, char header[HEADER_MAX])
{
    const struct rank_place *place = &section->place;
    snprintf(header, HEADER_MAX,
             "piece(format=%d, run=%016" PRIx64 ", generation=%" PRIu64
             ", rank=%d, ranks=%d, dropped=%" PRIu64 ", begin=%" PRId64,
             STATS_FORMAT, place->run, place->generation, place->rank, place->ranks, dropped,
             section->begin);
    if (section->step.marked)
        text_append(header, HEADER_MAX, ", step=%" PRIu64, section->step.number);
    if (section->end)
        text_append(header, HEADER_MAX, ", end=%" PRId64, section->end);
    bool is_for_file = section == &writer->current;
    if (is_for_file && writer->file.part)
        text_append(header, HEADER_MAX, ", part=%" PRIu64, writer->file.part);
    if (is_for_file)
        describe_rails(writer, header);
    text_append(header, HEADER_MAX, ", host=%s, job=%s)", writer->host, writer->job);
}

static void pack_preamble(const struct stats_writer *writer, const struct section *section,
                          uint64_t dropped, size_t node_bytes, struct preamble *preamble)
{
    char name[32], header[HEADER_MAX];
    snprintf(name, sizeof name, STATS_DEVICE_PREFIX "%016" PRIx64, writer->member);
    describe_piece(writer, section, dropped, header);

    Tensorflow__DeviceStepStats__ThreadNamesEntry threads[THREAD_COUNT], *entries[THREAD_COUNT];
    Tensorflow__DeviceStepStats device = TENSORFLOW__DEVICE_STEP_STATS__INIT;
    device.device = name;
    device.thread_names = entries;
    for_each_bit (thread, writer->threads | 1U << THREAD_HEADER) {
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

__attribute__((noinline)) static void append_piece(struct stats_writer *writer, size_t node_bytes)
{
    struct section *section = &writer->current;
    struct preamble preamble;
    pack_preamble(writer, section, writer->piece_dropped, node_bytes, &preamble);
    struct iovec parts[] = {{preamble.bytes, preamble.length},
                            {node_bytes ? section->nodes + writer->piece_start : NULL, node_bytes}};
    step_file_append(&writer->file, parts, COUNT_OF(parts));
}

static void write_piece(struct stats_writer *writer)
{
    struct section *section = &writer->current;
    size_t bytes = section->bytes - writer->piece_start;
    bool has_content = bytes || section->end || writer->piece_dropped ||
                       (!writer->marks_steps &&
                        memcmp(writer->rails, writer->rails_written, sizeof writer->rails) != 0);
    if (!has_content || !section->place.ranks)
        return;
    step_file_make_room(&writer->file, sizeof(struct preamble) + bytes);
    if (writer->file.fd >= 0)
        append_piece(writer, bytes);
    memcpy(writer->rails_written, writer->rails, sizeof writer->rails);
    if (!section->step.marked || section->bytes > KEPT_BYTES) {
        section->bytes = writer->piece_start;
        section->missing += writer->piece_nodes;
    }
    writer->piece_start = section->bytes;
    writer->piece_nodes = writer->piece_dropped = 0;
}

void stats_writer_flush(struct stats_writer *writer)
{
    if (!writer->current.step.marked)
        write_piece(writer);
}

/* Forgets the current section's nodes. */
static void start_section(struct stats_writer *writer, struct step_mark step, uint64_t ticks)
{
    struct section *section = &writer->current;
    section->step = step;
    section->begin = tick_scale_time(&writer->scale, ticks);
    section->end = 0;
    section->missing = section->bytes = 0;
    writer->piece_start = writer->piece_nodes = writer->piece_dropped = 0;
}

/* ---- Nodes ---- */

void stats_writer_count_dropped(struct stats_writer *writer, uint64_t records)
{
    writer->piece_dropped += records;
    writer->current.missing += records;
    if (records && !writer->warned) {
        writer->warned = true;
        log_warn("step statistics cannot be written as fast as they come, so some are dropped; "
                 "put VERBENA_STEP_STATS on a faster disk, or set VERBENA_TIMELINE_STEP");
    }
}

/* Where the next node goes, or NULL if it is dropped. */
static uint8_t *find_room(struct stats_writer *writer)
{
    struct section *section = &writer->current;
    if (section->bytes + NODE_BYTES_MAX > section->capacity) {
        size_t capacity = MIN(2 * MAX(section->capacity, NODE_BYTES_MAX), SECTION_BYTES_MAX);
        uint8_t *nodes =
            capacity > section->capacity ? heap_resize(section->nodes, capacity, 1) : NULL;
        if (!nodes) {
            stats_writer_count_dropped(writer, 1);
            return NULL;
        }
        section->nodes = nodes;
        section->capacity = capacity;
    }
    writer->piece_nodes++;
    return section->nodes + section->bytes;
}

static void add_node(struct stats_writer *writer, const struct record *record)
{
    struct section *section = &writer->current;
    /* Work from before the first step may end in it. */
    uint8_t *room = record->step.marked || !writer->marks_steps ? find_room(writer) : NULL;
    if (room)
        section->bytes += node_pack(record, &writer->scale, ++writer->serial, room);
    if (section->bytes - writer->piece_start >= writer->piece_bytes_max)
        write_piece(writer);
}

static void sample_counters(struct stats_writer *writer, const struct record *record)
{
    if (!(writer->threads & 1U << THREAD_COUNTERS))
        return;
    char changes[NODE_ATTRIBUTES_MAX];
    sampler_read(&writer->sampler, &record->counters, changes, sizeof changes);
    uint8_t *room = record->kind == RECORD_END ? find_room(writer) : NULL;
    if (room)
        writer->current.bytes += node_pack_counters(&writer->opening, record, changes,
                                                    &writer->scale, ++writer->serial, room);
    writer->opening = *record;
}

/* ---- Steps and places ---- */

static void set_place(struct stats_writer *writer, const struct rank_place *place)
{
    struct section *section = &writer->current;
    if (place->generation != section->place.generation)
        write_piece(writer);
    section->begin += place->clock_offset - writer->scale.offset;
    writer->scale.offset = place->clock_offset;
    section->place = *place;
}

static void end_step(struct stats_writer *writer, const struct record *record)
{
    struct section *section = &writer->current, spare = writer->last;
    section->end = MAX(section->begin, tick_scale_time(&writer->scale, record->ticks));
    write_piece(writer);
    writer->last = *section;
    section->nodes = spare.nodes;
    section->capacity = spare.capacity;
    start_section(writer, (struct step_mark){0}, record->ticks);
}

void stats_writer_take(struct stats_writer *writer, const struct record *record)
{
    switch (record->kind) {
    case RECORD_PLACE:
        set_place(writer, &record->place);
        break;
    case RECORD_RAIL:
        writer->rails[record->rail.index] = record->rail.totals;
        break;
    case RECORD_DEPARTURE:
        step_file_note_departure(&writer->file, record->departed);
        break;
    case RECORD_RESTART:
        memset(writer->rails_written, 0, sizeof writer->rails_written);
        writer->marks_steps = true;
        step_file_clear(&writer->file);
        start_section(writer, (struct step_mark){0}, record->ticks);
        break;
    case RECORD_BEGIN:
        write_piece(writer);
        start_section(writer, record->step, record->ticks);
        sample_counters(writer, record);
        break;
    case RECORD_END:
        sample_counters(writer, record);
        if (writer->current.step.marked)
            end_step(writer, record);
        break;
    default:
        add_node(writer, record);
    }
}

vb_status stats_writer_last_step(const struct stats_writer *writer, vb_stats_message message,
                                 void **data, size_t *bytes)
{
    const struct section *step = &writer->last;
    if (!step->end)
        return FAIL(VB_ERR_INVALID, "no recorded step has ended yet; mark one with vb_step_begin "
                                    "and vb_step_end");
    struct preamble preamble;
    pack_preamble(writer, step, step->missing, step->bytes, &preamble);

    Tensorflow__SessionMetadata session = TENSORFLOW__SESSION_METADATA__INIT;
    Tensorflow__RunMetadata run = TENSORFLOW__RUN_METADATA__INIT;
    session.name = (char *)writer->job;
    session.version = writer->job_version;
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

vb_status stats_writer_open(struct stats_writer *writer, const struct settings *settings,
                            uint64_t member, unsigned threads, const char *port_folders)
{
    writer->member = member;
    writer->threads = threads;
    writer->job_version = settings->job_version;
    printable_copy(writer->job, sizeof writer->job, settings->job_id);
    gethostname(writer->host, sizeof writer->host);
    printable_copy(writer->host, sizeof writer->host, writer->host);

    tick_scale_init(&writer->scale);
    writer->opening.ticks = writer->scale.first.ticks;
    start_section(writer, (struct step_mark){0}, writer->opening.ticks);
    size_t ranks = MAX(settings->world_size, 1), share = settings->step_stats_limit / ranks;
    writer->file.fd = -1;
    if (settings->step_stats_limit && share < SHARE_BYTES_MIN)
        return FAIL(VB_ERR_INVALID,
                    "VERBENA_STEP_STATS_LIMIT is %s, and must be at least %s, which is %s a rank",
                    text_bytes(settings->step_stats_limit).text,
                    text_bytes(ranks * SHARE_BYTES_MIN).text, text_bytes(SHARE_BYTES_MIN).text);
    writer->piece_bytes_max = share ? MIN(share / PIECES_IN_SHARE_MIN, PIECE_BYTES) : PIECE_BYTES;
    TRY(step_file_open(&writer->file, settings->step_stats, member, share));
    return threads & 1U << THREAD_COUNTERS ? sampler_open(&writer->sampler, port_folders) : VB_OK;
}

void stats_writer_close(struct stats_writer *writer)
{
    write_piece(writer);
    step_file_close(&writer->file);
    sampler_close(&writer->sampler);
    free(writer->current.nodes);
    free(writer->last.nodes);
}
