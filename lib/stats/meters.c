#include "stats/meters.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/heap.h"
#include "base/text.h"

#define DIGITS_MAX 20

/* A counter that cannot be read stands still. */
static uint64_t read_counter(const char *path, uint64_t previous)
{
    char digits[DIGITS_MAX + 2] = "";
    int fd = fd_own(open(path, O_RDONLY | O_CLOEXEC));
    bool known = fd >= 0 && read(fd, digits, sizeof digits - 1) > 0;
    fd_close(&fd);
    return known ? strtoull(digits, NULL, 10) : previous;
}

static int compare_names(const void *one, const void *other)
{
    return strcmp(basename(*(char *const *)one), basename(*(char *const *)other));
}

vb_status meters_open(struct meters *meters, const char *port_folders)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/*counters/*", port_folders);
    if (!port_folders[0] || glob(pattern, GLOB_BRACE, NULL, &meters->files) != 0)
        return VB_OK;
    qsort(meters->files.gl_pathv, meters->files.gl_pathc, sizeof(char *), compare_names);
    if (!(meters->readings = heap_calloc(meters->files.gl_pathc, sizeof *meters->readings)))
        return VB_ERR_NOMEM;
    for (size_t i = 0; i < meters->files.gl_pathc; i++)
        meters->readings[i] = read_counter(meters->files.gl_pathv[i], 0);
    return VB_OK;
}

void meters_close(struct meters *meters)
{
    globfree(&meters->files);
    free(meters->readings);
}

static void read_ports(struct meters *meters, char *text, size_t capacity)
{
    char **paths = meters->files.gl_pathv;
    uint64_t rise = 0;
    for (size_t i = 0; i < meters->files.gl_pathc; i++) {
        uint64_t before = meters->readings[i];
        meters->readings[i] = read_counter(paths[i], before);
        rise += MAX(meters->readings[i], before) - before;
        if (i + 1 < meters->files.gl_pathc && compare_names(&paths[i], &paths[i + 1]) == 0)
            continue;
        const char *name = basename(paths[i]);
        if (rise && strlen(text) + strlen(name) + sizeof ", nic.=" + DIGITS_MAX <= capacity)
            text_append(text, capacity, ", nic.%s=%" PRIu64, name, rise);
        rise = 0;
    }
}

void meters_read(struct meters *meters, const vb_counters *library, char *text, size_t capacity)
{
#define CHANGE(name) (library->name - meters->library.name)
    snprintf(text, capacity,
             "shm_bytes=%" PRIu64 ", verbs_bytes=%" PRIu64 ", tcp_bytes=%" PRIu64
             ", staged_bytes=%" PRIu64 ", work_requests=%" PRIu64 ", doorbells=%" PRIu64
             ", completions=%" PRIu64 ", sleeps=%" PRIu64,
             CHANGE(shm_bytes), CHANGE(verbs_bytes), CHANGE(tcp_bytes), CHANGE(staged_bytes),
             CHANGE(work_requests), CHANGE(doorbells), CHANGE(completions), CHANGE(sleeps));
#undef CHANGE
    meters->library = *library;
    if (meters->readings)
        read_ports(meters, text, capacity);
}
