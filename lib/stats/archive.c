#include "stats/archive.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/folder.h"
#include "base/log.h"
#include "stats/file.h"
#include "stats/format.h"

static void give_up(struct archive *archive)
{
    log_warn("cannot write %s: %m; the job goes on without this file of step statistics",
             archive->path);
    /* Only whole pieces stay. */
    if (archive->fd >= 0 && ftruncate(archive->fd, archive->bytes) != 0)
        log_info("%s ends in a torn piece: %m", archive->path);
    archive_close(archive);
}

vb_status archive_open(struct archive *archive, const char *folder, uint64_t member)
{
    archive->fd = -1;
    if (!folder[0])
        return VB_OK;
    snprintf(archive->path, sizeof archive->path, "%s/%016" PRIx64 STATS_FILE_ENDING, folder,
             member);
    if (folder_make(folder))
        archive->fd = fd_own(open(archive->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (archive->fd >= 0)
        return VB_OK;
    if (errno != ENOSPC && errno != EDQUOT)
        return FAIL(VB_ERR_INVALID, "VERBENA_STEP_STATS: cannot make a file in the folder %s: %m",
                    folder);
    give_up(archive);
    return VB_OK;
}

void archive_close(struct archive *archive)
{
    if (archive->fd >= 0 && archive->bytes == 0)
        unlink(archive->path);
    fd_close(&archive->fd);
}

void archive_append(struct archive *archive, const struct iovec *parts, int count)
{
    if (archive->fd < 0)
        return;
    if (!file_append(archive->fd, archive->bytes, parts, count)) {
        give_up(archive);
        return;
    }
    for (int i = 0; i < count; i++)
        archive->bytes += parts[i].iov_len;
}

void archive_clear(struct archive *archive)
{
    if (archive->fd < 0 || archive->bytes == 0)
        return;
    if (ftruncate(archive->fd, 0) == 0 && lseek(archive->fd, 0, SEEK_SET) == 0)
        archive->bytes = 0;
    else
        give_up(archive);
}
