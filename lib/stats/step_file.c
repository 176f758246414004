#include "stats/step_file.h"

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

static void give_up(struct step_file *file)
{
    log_warn("cannot write %s: %m; the job goes on without this file of step statistics",
             file->path);
    /* Only whole pieces stay. */
    if (file->fd >= 0 && ftruncate(file->fd, file->bytes) != 0)
        log_info("%s ends in a torn piece: %m", file->path);
    step_file_close(file);
}

vb_status step_file_open(struct step_file *file, const char *folder, uint64_t member)
{
    file->fd = -1;
    if (!folder[0])
        return VB_OK;
    snprintf(file->path, sizeof file->path, "%s/%016" PRIx64 STATS_FILE_ENDING, folder, member);
    if (folder_make(folder))
        file->fd = fd_own(open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (file->fd >= 0)
        return VB_OK;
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
}

void step_file_append(struct step_file *file, const struct iovec *parts, int count)
{
    if (file->fd < 0)
        return;
    if (!file_append(file->fd, file->bytes, parts, count)) {
        give_up(file);
        return;
    }
    for (int i = 0; i < count; i++)
        file->bytes += parts[i].iov_len;
}

void step_file_clear(struct step_file *file)
{
    if (file->fd < 0 || file->bytes == 0)
        return;
    if (ftruncate(file->fd, 0) == 0 && lseek(file->fd, 0, SEEK_SET) == 0)
        file->bytes = 0;
    else
        give_up(file);
}
