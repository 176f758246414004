#include "tools/mem/folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/heap.h"
#include "base/printable.h"
#include "base/text.h"
#include "stats/format.h"
#include "tools/command.h"
#include "tools/mem/dump.h"

struct row {
    struct mem_origin origin;
    int order;
    size_t size, in_use, peak;
    double fragmentation;
    char file[NAME_MAX + 1];
};

static int names_dump(const struct dirent *entry)
{
    return fnmatch("*" DUMP_FILE_ENDING, entry->d_name, 0) == 0;
}

static vb_status read_row(const char *folder, const char *name, struct row *row)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    struct stat facts;
    if (stat(path, &facts) == 0 && !S_ISREG(facts.st_mode))
        return FAIL(VB_ERR_INVALID, "%s is not a file", path);
    struct mem_dump dump;
    vb_status status = WITHIN(mem_dump_load(path, &dump), "%s", path);
    if (status == VB_OK) {
        *row = (struct row){.origin = dump.origin,
                            .size = dump.used.bytes + dump.free.bytes,
                            .in_use = dump.used.bytes,
                            .peak = dump.message->stats->peak_bytes_in_use,
                            .fragmentation = dump.fragmentation};
        printable_copy(row->file, sizeof row->file, name);
    }
    mem_dump_free(&dump);
    return status;
}

static bool has_rank(const struct row *row)
{
    return row->origin.is_known && row->origin.rank >= 0;
}

/* Those without a rank come last. */
static int compare_rows(const void *one, const void *other)
{
    const struct row *a = one, *b = other;
    int order = COMPARE(has_rank(b), has_rank(a)) ?: COMPARE(a->origin.rank, b->origin.rank);
    return order ?: a->order - b->order;
}

static void print_rows(const struct row *rows, int count)
{
    static const char columns[] = "%5s  %-*s %10s %10s %10s %13s  %s\n";
    int width = (int)strlen("host");
    for (int i = 0; i < count; i++)
        width = MAX(width, (int)strlen(rows[i].origin.host));
    printf(columns, "rank", width, "host", "size", "in use", "peak", "fragmentation", "file");
    for (const struct row *row = rows; row < rows + count; row++) {
        char rank[16] = "-", fragmentation[16];
        if (has_rank(row))
            snprintf(rank, sizeof rank, "%d", row->origin.rank);
        snprintf(fragmentation, sizeof fragmentation, "%.1f%%", 100 * row->fragmentation);
        printf(columns, rank, width, row->origin.is_known ? row->origin.host : "-",
               text_bytes(row->size).text, text_bytes(row->in_use).text, text_bytes(row->peak).text,
               fragmentation, row->file);
    }
}

static vb_status print_files(const char *path, struct dirent *const *entries, int count)
{
    struct row *rows = heap_calloc(count, sizeof *rows);
    if (!rows)
        return VB_ERR_NOMEM;
    int readable = 0;
    for (int i = 0; i < count; i++) {
        if (read_row(path, entries[i]->d_name, &rows[readable]) == VB_OK)
            rows[readable++].order = i;
        else
            command_complain("%s", vb_last_error());
    }
    qsort(rows, readable, sizeof *rows, compare_rows);
    if (readable)
        print_rows(rows, readable);
    free(rows);
    return readable == count
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "%d of %d dumps could not be read", count - readable, count);
}

vb_status mem_print_folder(const char *path)
{
    struct dirent **entries;
    int count = scandir(path, &entries, names_dump, versionsort);
    if (count < 0)
        return FAIL(VB_ERR_INVALID, "cannot read the folder %s: %m", path);
    vb_status status = count ? print_files(path, entries, count)
                             : FAIL(VB_ERR_INVALID,
                                    "%s has no *" DUMP_FILE_ENDING
                                    "; run the job with VERBENA_MEMORY_DUMP set to it",
                                    path);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status;
}
