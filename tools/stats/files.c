#include "tools/stats/files.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/heap.h"
#include "base/message.h"
#include "base/printable.h"
#include "base/text.h"
#include "tools/command.h"
#include "tools/stats/event.h"

#define RUNS_LISTED 8
#define WIRE_TYPE_LENGTH 2
#define NODE_TAG 0x12 /* of node_stats */

/* ---- Pieces ---- */

static vb_status junk(const struct member *member)
{
    return member->at.offset ? FAIL(VB_ERR_INVALID, "%s is damaged at byte %zu",
                                    member->at.file->path, member->at.offset)
                             : FAIL(VB_ERR_INVALID, "%s does not hold Verbena's step statistics",
                                    member->at.file->path);
}

static void read_rail(const struct attribute *attribute, struct rail_metrics *rail)
{
    printable_copy(rail->name, sizeof rail->name, attribute->name + strlen(STATS_RAIL_PREFIX));
    size_t length = strcspn(attribute->value, "/");
    while (rail->state < RAIL_STATES &&
           strncmp(attribute->value, rail_state_name(rail->state), length) != 0)
        rail->state++;
    char *end = (char *)attribute->value + length;
    rail->sent_bytes = *end ? strtoull(end + 1, &end, 10) : 0;
    rail->failures = *end ? strtoull(end + 1, NULL, 10) : 0;
}

static vb_status read_header(const char *list, struct piece *piece)
{
    struct member *member = piece->member;
    uint64_t format = 0, rank = 0, ranks = 0, begin = 0, end = 0;
    int rails = 0;
    for (struct attribute attribute; attribute_next(&list, &attribute);) {
        attribute_number(&attribute, "format", 10, &format);
        attribute_number(&attribute, "run", 16, &member->run);
        attribute_number(&attribute, "generation", 10, &member->generation);
        attribute_number(&attribute, "rank", 10, &rank);
        attribute_number(&attribute, "ranks", 10, &ranks);
        attribute_number(&attribute, "dropped", 10, &piece->dropped);
        attribute_number(&attribute, "begin", 10, &begin);
        attribute_number(&attribute, "end", 10, &end);
        piece->in_step |= attribute_number(&attribute, "step", 10, &piece->step);
        attribute_number(&attribute, "part", 10, &member->at.file->part);
        if (strncmp(attribute.name, STATS_RAIL_PREFIX, strlen(STATS_RAIL_PREFIX)) == 0 &&
            rails < STATS_RAILS_MAX)
            read_rail(&attribute, &piece->rails[rails++]);
        if (strcmp(attribute.name, "host") == 0)
            printable_copy(member->host, sizeof member->host, attribute.value);
        if (strcmp(attribute.name, "job") == 0)
            printable_copy(member->job, sizeof member->job, attribute.value);
    }
    if (format > STATS_FORMAT)
        return FAIL(VB_ERR_INVALID, "%s has format %" PRIu64 ", and needs a later Verbena",
                    member->at.file->path, format);
    if (!format || rank >= ranks || ranks > INT32_MAX)
        return junk(member);
    member->rank = rank;
    member->ranks = ranks;
    piece->begin = time_bounded(begin);
    piece->end = end ? MAX(piece->begin, time_bounded(end)) : 0;
    return VB_OK;
}

static vb_status understand(struct piece *piece)
{
    const Tensorflow__DeviceStepStats *device = piece->device;
    struct member *member = piece->member;
    if (!device || strncmp(device->device, STATS_DEVICE_PREFIX, strlen(STATS_DEVICE_PREFIX)) != 0)
        return junk(member);
    uint64_t id = strtoull(device->device + strlen(STATS_DEVICE_PREFIX), NULL, 16);
    if (member->at.offset && id != member->id)
        return FAIL(VB_ERR_INVALID, "%s holds several members; keep their files apart",
                    member->at.file->path);
    member->id = id;
    for (size_t i = 0; i < device->n_thread_names; i++) {
        const char *bracket = strchr(device->thread_names[i]->value, '(');
        if (device->thread_names[i]->key == THREAD_HEADER && bracket)
            return read_header(bracket + 1, piece);
    }
    return junk(member);
}

/* Gives the bytes of the tag and the length, or 0 if the file ends in them. */
static vb_status read_frame(struct member *member, size_t *frame, size_t *length)
{
    int byte = getc(member->at.file->stream);
    *frame = *length = 0;
    /* A host that crashed may leave zeros where its last writes should be. */
    bool zeros = byte == 0 && member->at.offset;
    while (zeros && byte == 0)
        byte = getc(member->at.file->stream);
    if (byte != EOF && (zeros || byte != STATS_PIECE_TAG))
        return junk(member);
    for (size_t count = 0; byte != EOF && (byte = getc(member->at.file->stream)) != EOF; count++) {
        *length |= (size_t)(byte & 0x7f) << 7 * count;
        if (*length > STATS_PIECE_MAX || count > 4)
            return junk(member);
        if (byte < 0x80) {
            *frame = count + 2;
            break;
        }
    }
    return VB_OK;
}

/* Whether what there is of a piece starts as one does: with field 1, the device's name. */
static bool starts_well(const uint8_t *bytes, size_t length)
{
    return length < 1 ||
           (bytes[0] == STATS_PIECE_TAG &&
            (length < 2 || memcmp(bytes + 2, STATS_DEVICE_PREFIX,
                                  MIN(length - 2, strlen(STATS_DEVICE_PREFIX))) == 0));
}

/* Moves the fields other than the nodes to the front, and gives their length. All fields of a
 * DeviceStepStats have a tag of one byte, and a length. What does not is kept as it is. */
static size_t strip_nodes(uint8_t *bytes, size_t length)
{
    size_t kept = 0;
    for (size_t at = 0, field; at < length; at += field) {
        size_t value = 0, frame = 1;
        for (bool more = true; more && frame < 6 && at + frame < length; frame++) {
            value |= (size_t)(bytes[at + frame] & 0x7f) << 7 * (frame - 1);
            more = bytes[at + frame] >= 0x80;
        }
        bool is_plain = (bytes[at] & 0x87) == WIRE_TYPE_LENGTH && frame + value <= length - at;
        field = is_plain ? frame + value : length - at;
        if (is_plain && bytes[at] == NODE_TAG)
            continue;
        memmove(bytes + kept, bytes + at, field);
        kept += field;
    }
    return kept;
}

/* At the end of the file, and at a torn piece, there is no device. */
static vb_status read_piece(struct member *member, bool with_nodes, struct piece *piece)
{
    const struct stats_file *file = member->at.file;
    size_t frame, length;
    *piece = (struct piece){member, member->at};
    /* What a running job has added since would not be in the steps that were counted. */
    if (member->at.offset >= file->size)
        return VB_OK;
    TRY(read_frame(member, &frame, &length));
    uint8_t *bytes = heap_calloc(length, 1);
    if (!bytes)
        return VB_ERR_NOMEM;
    size_t got = frame ? fread(bytes, 1, length, file->stream) : 0;
    bool whole = frame && got == length, plausible = starts_well(bytes, got);
    if (whole)
        piece->device = tensorflow__device_step_stats__unpack(
            NULL, with_nodes ? length : strip_nodes(bytes, length), bytes);
    free(bytes);
    if (ferror(file->stream))
        return FAIL(VB_ERR_SYSTEM, "cannot read %s: %m", file->path);
    if (!whole)
        return plausible ? VB_OK : junk(member);
    TRY(understand(piece));
    member->at.offset += frame + length;
    return VB_OK;
}

void piece_free(struct piece *piece)
{
    message_free(&piece->device);
}

static void seek(struct member *member, struct position position)
{
    member->at = position;
    if (position.file)
        fseeko(position.file->stream, (off_t)position.offset, SEEK_SET);
}

static void note_torn_end(struct position end)
{
    if (end.offset < end.file->size)
        command_complain("%s ends in an unfinished piece of %zu bytes, which is left out",
                         end.file->path, end.file->size - end.offset);
}

vb_status member_next_header(struct member *member, struct piece *piece)
{
    for (*piece = (struct piece){0}; member->at.file && !piece->device;) {
        TRY(read_piece(member, false, piece));
        if (!piece->device)
            seek(member, (struct position){member->at.file->next});
    }
    return VB_OK;
}

vb_status folder_next(struct folder *folder, struct piece *piece)
{
    for (*piece = (struct piece){0}; !piece->device;) {
        struct member *behind = NULL;
        for (struct member *each = folder->members; each < folder->members + folder->count; each++)
            if (each->at.file && (!behind || each->reached < behind->reached))
                behind = each;
        if (!behind)
            return VB_OK;
        TRY(read_piece(behind, true, piece));
        if (!piece->device) {
            note_torn_end(behind->at);
            seek(behind, (struct position){behind->at.file->next});
        }
    }
    size_t nodes = piece->device->n_node_stats;
    piece->member->reached = MAX(
        piece->end, nodes ? piece->device->node_stats[nodes - 1]->all_start_nanos : piece->begin);
    return VB_OK;
}

/* ---- The folder ---- */

static void drop_member(struct member *member)
{
    for (struct stats_file *file; (file = member->files);) {
        member->files = file->next;
        if (file->stream)
            fclose(file->stream);
        free(file->path);
        free(file);
    }
    *member = (struct member){0};
}

/* Goes there, and takes the member's id, place and time from the piece that is there. If there is
 * none, it goes to the end. */
static vb_status start_member(struct member *member, struct position start)
{
    struct piece first;
    seek(member, start);
    vb_status status = read_piece(member, false, &first);
    if (status == VB_OK && !first.device)
        note_torn_end(start);
    seek(member, first.device ? start : (struct position){0});
    member->reached = first.begin;
    piece_free(&first);
    return status;
}

static vb_status open_member(struct member *member, const char *folder, const char *name)
{
    struct stats_file *file = member->files = heap_calloc(1, sizeof *file);
    char *path;
    if (!file || asprintf(&path, "%s/%s", folder, name) < 0)
        return FAIL(VB_ERR_NOMEM, "the heap has no room for a path");
    file->path = path;
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return FAIL(VB_ERR_INVALID, "%s is not a file", path);
    file->stream = fopen(path, "re");
    /* A running job may have renamed or removed it since the folder was listed. */
    if (!file->stream && errno == ENOENT && lstat(path, &status) != 0)
        return VB_OK;
    if (!file->stream || fstat(fileno(file->stream), &status) != 0)
        return FAIL(VB_ERR_SYSTEM, "cannot open %s: %m", path);
    file->size = status.st_size;
    return start_member(member, (struct position){file});
}

bool names_statistics(const char *path)
{
    return fnmatch("*" STATS_FILE_ENDING, path, 0) == 0;
}

static int has_ending(const struct dirent *entry)
{
    return names_statistics(entry->d_name);
}

static vb_status add_member(struct folder *folder, const char *path, const char *name,
                            const uint64_t *run)
{
    struct member *member = &folder->members[folder->count];
    vb_status status = open_member(member, path, name);
    if (status == VB_OK && member->at.file && (!run || member->run == *run))
        folder->count++;
    else
        drop_member(member);
    return status;
}

static int compare_members(const void *one, const void *other)
{
    const struct member *a = one, *b = other;
    return COMPARE(a->run, b->run) ?: COMPARE(a->generation, b->generation) ?: a->rank - b->rank;
}

static vb_status refuse_several_runs(const struct folder *folder, const char *path)
{
    char list[ERROR_TEXT_MAX / 2] = "", began[32];
    int runs = 0;
    for (int i = 0; i < folder->count; i++) {
        const struct member *member = &folder->members[i];
        if ((i && member->run == member[-1].run) || ++runs > RUNS_LISTED)
            continue;
        time_t seconds = member->reached / SECOND;
        strftime(began, sizeof began, "%F %T", localtime(&seconds));
        text_append(list, sizeof list, "\n  %016" PRIx64 "  %s  size %d  %.40s", member->run, began,
                    member->ranks, member->job);
    }
    return FAIL(VB_ERR_INVALID,
                "%s holds files of %d runs; give each run a folder, or choose one with --run:%s",
                path, runs, list);
}

static int compare_files(const void *one, const void *other)
{
    const struct member *a = one, *b = other;
    return COMPARE(a->id, b->id) ?: COMPARE(a->files->part, b->files->part);
}

/* Closes the gaps that members without files leave, and numbers the rest. */
static void renumber(struct folder *folder)
{
    int count = 0;
    folder->origin = NEVER;
    for (int i = 0; i < folder->count; i++) {
        struct member member = folder->members[i];
        if (!member.files)
            continue;
        member.index = count;
        folder->members[count++] = member;
        folder->origin = MIN(folder->origin, member.reached);
    }
    folder->count = count;
}

/* So far, each file has been a member of its own. */
static vb_status join_parts(struct folder *folder)
{
    struct member *members = folder->members;
    qsort(members, folder->count, sizeof *members, compare_files);
    for (int i = folder->count - 1; i >= 0; i--) {
        struct stats_file *file = members[i].files;
        if (i == 0 || members[i].id != members[i - 1].id) {
            folder->is_trimmed |= file->part != 0;
            continue;
        }
        if (file->part == members[i - 1].files->part)
            return FAIL(VB_ERR_INVALID, "%s and %s are of the same member; remove one",
                        members[i - 1].files->path, file->path);
        members[i - 1].files->next = file;
        members[i].files = NULL;
    }
    renumber(folder);
    return VB_OK;
}

static vb_status settle_members(struct folder *folder, const char *path)
{
    struct member *members = folder->members;
    TRY(join_parts(folder));
    qsort(members, folder->count, sizeof *members, compare_members);
    renumber(folder);
    return members[0].run == members[folder->count - 1].run ? VB_OK
                                                            : refuse_several_runs(folder, path);
}

vb_status folder_start_at(struct folder *folder, const struct position *starts)
{
    for (int i = 0; i < folder->count; i++) {
        if (starts[i].file)
            TRY(start_member(&folder->members[i], starts[i]));
        else
            drop_member(&folder->members[i]);
    }
    renumber(folder);
    return VB_OK;
}

vb_status folder_open(struct folder *folder, const char *path, const uint64_t *run)
{
    *folder = (struct folder){0};
    struct dirent **entries;
    int count = scandir(path, &entries, has_ending, alphasort);
    if (count < 0)
        return FAIL(VB_ERR_INVALID, "cannot read the folder %s: %m", path);
    folder->members = heap_calloc(count, sizeof *folder->members);
    vb_status status = folder->members ? VB_OK : VB_ERR_NOMEM;
    for (int i = 0; i < count; i++) {
        if (status == VB_OK)
            status = add_member(folder, path, entries[i]->d_name, run);
        free(entries[i]);
    }
    free(entries);
    TRY(status);

    if (count == 0)
        return FAIL(VB_ERR_INVALID,
                    "%s has no *" STATS_FILE_ENDING
                    "; run the job with VERBENA_STEP_STATS set to it",
                    path);
    if (folder->count == 0 && run)
        return FAIL(VB_ERR_INVALID, "%s has no file of the run %016" PRIx64, path, *run);
    if (folder->count == 0)
        return FAIL(VB_ERR_INVALID, "the files in %s hold no whole step yet", path);
    return settle_members(folder, path);
}

void folder_close(struct folder *folder)
{
    for (int i = 0; i < folder->count; i++)
        drop_member(&folder->members[i]);
    free(folder->members);
}
