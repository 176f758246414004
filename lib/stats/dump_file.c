/* Where dumps go, and when. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/folder.h"
#include "base/log.h"
#include "base/printable.h"
#include "base/text.h"
#include "config/resolved.h"
#include "proto/dump_origin.pb-c.h"
#include "stats/dump.h"
#include "stats/file.h"
#include "stats/format.h"

/* The folder is a setting, and the name of a file in it is short. */
#define DUMP_PATH_MAX (SETTING_TEXT_MAX + 128)

#define PREFACE_MAX (HOST_NAME_MAX + 64)

static size_t pack_preface(const struct member_identity *member, uint8_t packed[PREFACE_MAX])
{
    char host[sizeof member->host];
    printable_copy(host, sizeof host, member->host);
    Verbena__DumpOrigin origin = VERBENA__DUMP_ORIGIN__INIT;
    Verbena__DumpPreface preface = VERBENA__DUMP_PREFACE__INIT;
    origin.member = member->id;
    origin.host = host;
    origin.rank = member->size ? (int32_t)member->rank : -1;
    origin.generation = member->generation;
    preface.origin = &origin;
    return verbena__dump_preface__pack(&preface, packed);
}

static vb_status write_all(int fd, const struct member_identity *member, void *data, size_t bytes)
{
    uint8_t preface[PREFACE_MAX];
    struct iovec parts[] = {{preface, pack_preface(member, preface)}, {data, bytes}};
    if (file_append(fd, 0, parts, COUNT_OF(parts)))
        return VB_OK;
    return errno == EFBIG
               ? FAIL(VB_ERR_SYSTEM, "it needs %s; raise `ulimit -f`", text_bytes(bytes).text)
               : FAIL(VB_ERR_SYSTEM, "%m");
}

vb_status dump_write(vb_pool *pool, const struct member_identity *member, const char *path)
{
    void *data;
    size_t bytes;
    TRY(dump_encode(pool, &data, &bytes));
    int fd = fd_own(open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    vb_status status = fd < 0 ? FAIL(VB_ERR_SYSTEM, "%m") : write_all(fd, member, data, bytes);
    fd_close(&fd);
    free(data);
    return WITHIN(status, "cannot write \"%s\"", path);
}

/* Without a number if that is 0. */
static void name_file(const struct dump_folder *folder, const vb_pool *part, const char *reason,
                      uint64_t number, char path[DUMP_PATH_MAX])
{
    snprintf(path, DUMP_PATH_MAX, "%s/%016" PRIx64 "-%s%s", folder->path, folder->member->id,
             pool_memory(part) == MEMORY_DEVICE ? "device-" : "", reason);
    if (number)
        text_append(path, DUMP_PATH_MAX, "-%" PRIu64, number);
    text_append(path, DUMP_PATH_MAX, DUMP_FILE_ENDING);
}

static vb_status write_in_folder(const struct dump_folder *folder, vb_pool *pool, const char *path)
{
    if (!folder_make(folder->path))
        return FAIL(VB_ERR_SYSTEM, "cannot make the folder \"%s\": %m", folder->path);
    vb_status status = dump_write(pool, folder->member, path);
    if (status != VB_OK)
        unlink(path);
    return status;
}

static vb_status write_requested(const struct dump_folder *folder, vb_pool *part, uint64_t number)
{
    char path[DUMP_PATH_MAX];
    if (number > DUMPS_ON_REQUEST) {
        name_file(folder, part, "requested", number - DUMPS_ON_REQUEST, path);
        unlink(path);
    }
    name_file(folder, part, "requested", number, path);
    return write_in_folder(folder, part, path);
}

vb_status dump_on_request(struct dump_folder *folder, vb_pool *pool)
{
    if (!*folder->path)
        return FAIL(VB_ERR_INVALID, "pass a path, or set VERBENA_MEMORY_DUMP to a folder");
    uint64_t number = ++folder->requests;
    vb_pool *device = pool_part(pool, MEMORY_DEVICE);
    TRY(write_requested(folder, pool, number));
    return device ? write_requested(folder, device, number) : VB_OK;
}

/* Leaves the last error as it was. */
static bool write_or_warn(struct dump_folder *folder, vb_pool *pool, const char *path)
{
    struct kept_error kept = keep_error();
    bool written = write_in_folder(folder, pool, path) == VB_OK;
    if (!written && !atomic_exchange(&folder->warned, true))
        log_warn("VERBENA_MEMORY_DUMP: %s", vb_last_error());
    restore_error(&kept);
    return written;
}

void dump_on_exhaustion(struct dump_folder *folder, vb_pool *part)
{
    uint64_t number = ++folder->exhaustions[pool_memory(part)];
    if (!*folder->path || number > DUMPS_ON_EXHAUSTION)
        return;
    char path[DUMP_PATH_MAX];
    name_file(folder, part, "exhausted", number, path);
    if (write_or_warn(folder, part, path))
        error_set("%s; see `verbena mem %s`", vb_last_error(), path);
}

static void write_final(struct dump_folder *folder, vb_pool *part)
{
    char path[DUMP_PATH_MAX];
    name_file(folder, part, "final", 0, path);
    write_or_warn(folder, part, path);
}

void dump_at_finalize(struct dump_folder *folder, vb_pool *pool)
{
    if (!*folder->path)
        return;
    vb_pool *device = pool_part(pool, MEMORY_DEVICE);
    write_final(folder, pool);
    if (device)
        write_final(folder, device);
}
