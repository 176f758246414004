#include "stats/step_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/folder.h"
#include "base/heap.h"
#include "base/log.h"
#include "stats/file.h"
#include "stats/format.h"

#define OLDER_FILE_ENDING ".older" STATS_FILE_ENDING
#define PARTS_KEPT 2

static void name_file(const struct step_file *file, uint64_t member, const char *ending,
                      char path[STEP_FILE_PATH_MAX])
{
    snprintf(path, STEP_FILE_PATH_MAX, "%s/%016" PRIx64 "%s", file->folder, member, ending);
}

static void remove_file(const struct step_file *file, uint64_t member, const char *ending)
{
    char path[STEP_FILE_PATH_MAX];
    name_file(file, member, ending, path);
    unlink(path);
}

static bool create(struct step_file *file)
{
    file->bytes = 0;
    file->fd = fd_own(open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    return file->fd >= 0;
}

static void give_up(struct step_file *file)
{
    log_warn("cannot write %s/%016" PRIx64 STATS_FILE_ENDING
             ": %m; the job goes on without this file of step statistics",
             file->given_folder, file->member);
    /* Only whole pieces stay. */
    if (file->fd >= 0 && ftruncate(file->fd, file->bytes) != 0)
        log_info("%s ends in a torn piece: %m", file->path);
    step_file_close(file);
}

vb_status step_file_open(struct step_file *file, const char *folder, uint64_t member, size_t limit)
{
    file->fd = -1;
    if (!folder[0])
        return VB_OK;
    file->member = member;
    file->part_bytes = limit / PARTS_KEPT;
    file->given_folder = folder;
    if (folder_make(folder) && realpath(folder, file->folder)) {
        name_file(file, member, STATS_FILE_ENDING, file->path);
        if (create(file))
            return VB_OK;
    }
    if (errno != ENOSPC && errno != EDQUOT)
        return FAIL(VB_ERR_INVALID, "VERBENA_STEP_STATS: cannot make a file in the folder %s: %m",
                    folder);
    give_up(file);
    return VB_OK;
}

void step_file_close(struct step_file *file)
{
    if (file->fd >= 0 && file->bytes == 0)
        unlink(file->path);
    fd_close(&file->fd);
    free(file->departures);
    file->departures = NULL;
    file->departure_count = 0;
}

/* ---- Keeping to the limit ---- */

void step_file_note_departure(struct step_file *file, uint64_t member)
{
    struct departure *more =
        file->fd >= 0 && file->part_bytes
            ? heap_resize(file->departures, file->departure_count + 1, sizeof *more)
            : NULL;
    if (!more)
        return;
    more[file->departure_count++] = (struct departure){member, file->part};
    file->departures = more;
}

/* Every member tries, since each host may have a folder of its own. */
static void remove_departed(struct step_file *file)
{
    size_t kept = 0;
    for (size_t i = 0; i < file->departure_count; i++) {
        struct departure departure = file->departures[i];
        if (file->part < departure.part + PARTS_KEPT) {
            file->departures[kept++] = departure;
            continue;
        }
        remove_file(file, departure.member, OLDER_FILE_ENDING);
        remove_file(file, departure.member, STATS_FILE_ENDING);
    }
    file->departure_count = kept;
}

/* Somebody may have moved the file away to keep it. */
__attribute__((noinline)) static bool make_older(const struct step_file *file)
{
    char older[STEP_FILE_PATH_MAX];
    name_file(file, file->member, OLDER_FILE_ENDING, older);
    return rename(file->path, older) == 0 || errno == ENOENT;
}

void step_file_make_room(struct step_file *file, size_t bytes)
{
    if (file->fd < 0 || !file->part_bytes || file->bytes + bytes <= file->part_bytes)
        return;
    if (!make_older(file)) {
        give_up(file);
        return;
    }
    fd_close(&file->fd);
    file->part++;
    if (create(file))
        remove_departed(file);
    else
        give_up(file);
}

/* ---- Writing ---- */

void step_file_append(struct step_file *file, const struct iovec *parts, int count)
{
    if (file->fd < 0)
        return;
    if (file_append(file->fd, file->bytes, parts, count))
        file->bytes += file_parts_bytes(parts, count);
    else
        give_up(file);
}

void step_file_clear(struct step_file *file)
{
    if (file->fd < 0 || file->bytes == 0)
        return;
    if (file->part)
        remove_file(file, file->member, OLDER_FILE_ENDING);
    file->part = 0;
    for (size_t i = 0; i < file->departure_count; i++)
        file->departures[i].part = 0;
    if (ftruncate(file->fd, 0) == 0 && lseek(file->fd, 0, SEEK_SET) == 0)
        file->bytes = 0;
    else
        give_up(file);
}
