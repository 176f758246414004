/* verbena mem: a memory dump as tables, or as a picture. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/text.h"
#include "tools/command.h"
#include "tools/flag_table.h"
#include "tools/mem/folder.h"
#include "tools/mem/svg.h"

#define HOLDERS_SHOWN 20

static void print_amount(const char *heading, size_t bytes, size_t count, const char *noun)
{
    printf("%-15s%s in %zu %s%s", heading, text_bytes(bytes).text, count, noun,
           count == 1 ? "" : "s");
}

static void print_totals(const struct mem_dump *dump)
{
    const Tensorflow__MemAllocatorStats *stats = dump->message->stats;
    printf("%-15s%s\n", "allocator", mem_shown_name(dump->message->allocator_name));
    if (dump->origin.is_known)
        printf("%-15s%s\n", "owner", mem_describe_owner(&dump->origin).text);
    print_amount("size", dump->used.bytes + dump->free.bytes, dump->region_count, "region");
    putchar('\n');
    print_amount("in use", dump->used.bytes, dump->used.chunks, "chunk");
    printf(", for requests of %s\n", text_bytes(dump->requested_bytes).text);
    print_amount("free", dump->free.bytes, dump->free.chunks, "chunk");
    printf(", the largest %s\n", text_bytes(dump->largest_free).text);
    if (dump->held.chunks) {
        print_amount("held", dump->held.bytes, dump->held.chunks, "free chunk");
        puts(", until pending Work ends");
    }
    printf("%-15s%.1f%%\n", "fragmentation", 100 * dump->fragmentation);
    printf("%-15s%s\n", "peak in use", text_bytes(stats->peak_bytes_in_use).text);
    printf("%-15s%" PRId64 ", the largest %s\n", "allocations", stats->num_allocs,
           text_bytes(stats->largest_alloc_size).text);
}

static void print_bins(const struct mem_dump *dump)
{
    printf("\n%3s %10s %12s %11s %12s %11s\n", "bin", "from", "used chunks", "used", "free chunks",
           "free");
    for (int bin = 0; bin < BIN_COUNT; bin++) {
        struct mem_tally used = dump->used_by_bin[bin], unused = dump->free_by_bin[bin];
        if (used.chunks || unused.chunks)
            printf("%3d %10s %12zu %11s %12zu %11s\n", bin, text_bytes(CHUNK_GRANULE << bin).text,
                   used.chunks, text_bytes(used.bytes).text, unused.chunks,
                   text_bytes(unused.bytes).text);
    }
}

/* The name comes last, where neither its width nor its direction can move another column. */
static void print_holders(const struct mem_dump *dump)
{
    printf("\n%10s %7s %8s %13s  %s\n", "in use", "share", "chunks", "steps", "holder");
    for (size_t i = 0; i < MIN(dump->holder_count, HOLDERS_SHOWN); i++) {
        const struct mem_holder *holder = &dump->holders[i];
        struct short_text steps = {""};
        text_append(steps.text, sizeof steps.text, "%" PRIu64, holder->first_step);
        if (holder->last_step != holder->first_step)
            text_append(steps.text, sizeof steps.text, "-%" PRIu64, holder->last_step);
        printf("%10s %6.1f%% %8zu %13s  %s\n", text_bytes(holder->used.bytes).text,
               100.0 * (double)holder->used.bytes / (double)dump->used.bytes, holder->used.chunks,
               steps.text, mem_shown_name(holder->name));
    }
    if (dump->holder_count > HOLDERS_SHOWN)
        printf("and %zu more\n", dump->holder_count - HOLDERS_SHOWN);
}

static void print_tables(const struct mem_dump *dump)
{
    print_totals(dump);
    if (dump->region_count)
        print_bins(dump);
    if (dump->holder_count)
        print_holders(dump);
}

static vb_status show(const char *path, bool svg)
{
    struct stat facts;
    if (stat(path, &facts) == 0 && S_ISDIR(facts.st_mode))
        return svg ? FAIL(VB_ERR_INVALID, "%s is a folder, and --svg draws one dump", path)
                   : mem_print_folder(path);
    struct mem_dump dump;
    vb_status status = WITHIN(mem_dump_load(path, &dump), "%s", path);
    if (status == VB_OK)
        (svg ? mem_print_svg : print_tables)(&dump);
    mem_dump_free(&dump);
    return status;
}

static vb_status take_svg(void *svg, const struct flag_row *row, const char *text)
{
    *(bool *)svg = true;
    return VB_OK;
}

int mem_main(int argc, char **argv)
{
    static const struct flag_row rows[] = {
        {FLAG_LONG_ONLY, "svg", NULL, "print a picture of the regions in place of the tables"},
    };
    static const struct flag_table table = {
        .rows = rows,
        .count = COUNT_OF(rows),
        .operand = "FILE | DIR",
        .about = "Prints the totals, fragmentation, bins and largest holders of a memory dump,\n"
                 "which VERBENA_MEMORY_DUMP or vb_dump_memory wrote. For a folder, it prints a\n"
                 "line for each dump, by rank.",
        .apply = take_svg,
        .surplus_hint = "name one dump or folder (a picture goes to stdout)",
    };
    bool svg = false;
    const char *path = NULL;
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &svg, &path, &exit_status))
        return exit_status;
    return path ? command_conclude(show(path, svg)) : command_misuse(argv[0], "name a memory dump");
}
