#include "mem/host.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

/* Kubernetes' cgroup paths have some 300 bytes. Of a longer one, only the ancestors count. */
#define CGROUP_PATH_MAX 1536
#define SHORT_LINE_MAX 64 /* a number with its key */

struct cgroup_version {
    const char *mount, *controller;
    const char *limits[2], *usage; /* files */
    const char *cache[2];          /* lines of memory.stat */
};

static const struct cgroup_version cgroup_versions[] = {
    {"/sys/fs/cgroup/memory",
     "memory",
     {"memory.limit_in_bytes"},
     "memory.usage_in_bytes",
     {"total_inactive_file ", "total_active_file "}},
    /* Past memory.high a process is throttled almost to a stop. */
    {"/sys/fs/cgroup",
     "",
     {"memory.max", "memory.high"},
     "memory.current",
     {"inactive_file ", "active_file "}},
};

/* Any call that grows the pool reads these files, perhaps on a small stack and with the heap
 * exhausted. So they are read by lines, through a small buffer. */
struct line_reader {
    int fd;
    char *next, *end;
    char buffer[512];
};

/* A file that cannot be opened has no lines. */
static void open_lines(struct line_reader *reader, const char *folder, const char *name)
{
    char path[CGROUP_PATH_MAX + SHORT_LINE_MAX];
    bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    reader->fd = fits ? fd_own(open(path, O_RDONLY | O_CLOEXEC)) : -1;
    reader->next = reader->end = reader->buffer;
}

static int read_byte(struct line_reader *reader)
{
    if (reader->next == reader->end) {
        ssize_t got = reader->fd < 0 ? 0 : read(reader->fd, reader->buffer, sizeof reader->buffer);
        if (got <= 0)
            return EOF;
        reader->next = reader->buffer;
        reader->end = reader->buffer + got;
    }
    return (unsigned char)*reader->next++;
}

/* Drops what does not fit. False, with an empty line, at the end of the file. */
static bool read_line(struct line_reader *reader, char *line, size_t capacity)
{
    size_t length = 0;
    int byte;
    while ((byte = read_byte(reader)) != EOF && byte != '\n')
        if (length + 1 < capacity)
            line[length++] = (char)byte;
    line[length] = '\0';
    return byte != EOF || length;
}

/* The file's first line that starts with `key`, or an empty one. */
static void find_line(const char *folder, const char *name, const char *key,
                      char line[SHORT_LINE_MAX])
{
    struct line_reader reader;
    open_lines(&reader, folder, name);
    while (read_line(&reader, line, SHORT_LINE_MAX) && strncmp(line, key, strlen(key)) != 0)
        continue;
    fd_close(&reader.fd);
}

/* The number after `key` at the start of a line, times the unit. */
static size_t read_number(const char *folder, const char *name, const char *key, size_t unit,
                          size_t otherwise)
{
    char line[SHORT_LINE_MAX], *end;
    find_line(folder, name, key, line);
    const char *digits = line + strnlen(line, strlen(key));
    size_t number = strtoull(digits, &end, 10);
    return end == digits ? otherwise : number * unit;
}

static void apply_cgroup(const struct cgroup_version *version, const char *folder,
                         struct host_memory *memory)
{
    size_t limit = SIZE_MAX;
    for (size_t i = 0; i < COUNT_OF(version->limits) && version->limits[i]; i++) {
        size_t value = read_number(folder, version->limits[i], "", 1, SIZE_MAX);
        limit = MIN(limit, value);
    }
    if (limit > SIZE_MAX / 4) /* version 1 spells "none" as about 2^63 */
        return;

    size_t held = read_number(folder, version->usage, "", 1, 0);
    for (size_t i = 0; i < COUNT_OF(version->cache); i++) {
        size_t cache = read_number(folder, "memory.stat", version->cache[i], 1, 0);
        held -= MIN(held, cache);
    }
    size_t available = limit - MIN(limit, held);
    memory->total = MIN(memory->total, limit);
    if (available < memory->available) {
        memory->available = available;
        memory->cgroup_bound = true;
    }
}

/* Every ancestor's limit holds too. A container may see only the tail of its path: then the
 * folders below the mount are missing, and the mount itself is its cgroup. */
static void apply_ancestry(const struct cgroup_version *version, const char *root, char *path,
                           struct host_memory *memory)
{
    for (char *cut = path + strlen(path); cut; cut = strrchr(path, '/')) {
        *cut = '\0';
        char folder[CGROUP_PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s%s%s", root, version->mount, path) <
            (int)sizeof folder)
            apply_cgroup(version, folder, memory);
    }
}

/* This process's path in that version's hierarchy, within `line`; or NULL. */
static char *find_cgroup(const struct cgroup_version *version, const char *root,
                         char line[CGROUP_PATH_MAX])
{
    struct line_reader reader;
    open_lines(&reader, root, "proc/self/cgroup");
    char *path = NULL;
    while (!path && read_line(&reader, line, CGROUP_PATH_MAX)) {
        char *colon = strchr(line, ':'); /* number:controller:path */
        size_t length = strlen(version->controller);
        if (colon && strncmp(colon + 1, version->controller, length) == 0 &&
            colon[length + 1] == ':')
            path = colon + length + 2;
    }
    fd_close(&reader.fd);
    return path;
}

struct host_memory host_memory_read(const char *root)
{
    root = root ? root : "";
    struct host_memory memory = {
        .total = read_number(root, "proc/meminfo", "MemTotal:", KIB, SIZE_MAX),
        .available = read_number(root, "proc/meminfo", "MemAvailable:", KIB, SIZE_MAX)};
    memory.physical = memory.total;

    for (size_t i = 0; i < COUNT_OF(cgroup_versions); i++) {
        char line[CGROUP_PATH_MAX], *path = find_cgroup(&cgroup_versions[i], root, line);
        if (path)
            apply_ancestry(&cgroup_versions[i], root, path, &memory);
    }
    return memory;
}
