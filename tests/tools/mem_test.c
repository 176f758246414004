#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mem/pool.h"
#include "proto/tensorflow/bfc_memory_map.pb-c.h"
#include "stats/dump.h"
#include "tests/tools/shell.h"

#define SAMPLE "tests/tools/sample.memory_dump.pb"

static char folder[] = "/tmp/verbena-mem-XXXXXX";
static struct shell shell;

static void enter_folder(void)
{
    cr_assert(mkdtemp(folder) && chdir(folder) == 0);
}

static void remove_folder(void)
{
    unlink("dump");
    unlink("other");
    rmdir(folder);
}

TestSuite(mem, .init = enter_folder, .fini = remove_folder, .timeout = 120);

static void write_pool(size_t crumbs)
{
    vb_pool *pool;
    void *ptr, *hole;
    cr_assert_eq(pool_create(&(struct pool_options){.numa_node = -1}, &pool), VB_OK);
    vb_pool_alloc(pool, MIB / 2, &hole);
    for (uint64_t step = 3; step <= 4; step++) {
        pool_set_step(pool, step);
        vb_pool_alloc_named(pool, MIB / 4, "gradients", &ptr);
    }
    vb_pool_alloc_named(pool, 3 * MIB, "weights", &ptr);
    vb_pool_free(pool, hole);
    while (crumbs--)
        vb_pool_alloc(pool, 1, &ptr);
    cr_assert_eq(
        dump_write(pool,
                   &(struct member_identity){.id = 0xab, .host = "<n>\n", .rank = 7, .size = 8},
                   "dump"),
        VB_OK);
    vb_pool_release(pool);
}

/* As another program might write it. */
static void write_chunk(uint64_t address, int64_t size, char *name)
{
    Tensorflow__MemChunk chunk = TENSORFLOW__MEM_CHUNK__INIT, *list = &chunk;
    Tensorflow__MemAllocatorStats stats = TENSORFLOW__MEM_ALLOCATOR_STATS__INIT;
    Tensorflow__MemoryDump dump = TENSORFLOW__MEMORY_DUMP__INIT;
    chunk.address = address;
    chunk.size = size;
    chunk.in_use = true;
    chunk.op_name = dump.allocator_name = name;
    dump.chunk = &list;
    dump.n_chunk = 1;
    dump.stats = &stats;
    uint8_t data[512];
    FILE *file = fopen("dump", "we");
    fwrite(data, 1, tensorflow__memory_dump__pack(&dump, data), file);
    fclose(file);
}

static void expect_tables(const char *script)
{
    shell_run(&shell, script, 0);
    expect_output(&shell, "size 6 MiB in 2 regions\n", 1);
    expect_output(&shell, "in use 4.5 MiB in 3 chunks, for requests of 3.5 MiB\n", 1);
    expect_output(&shell, "free 1.5 MiB in 2 chunks, the largest 1 MiB\n", 1);
    expect_output(&shell, "fragmentation 33.3%\n", 1);
    expect_output(&shell, "peak in use 5 MiB\nallocations 4, the largest 4 MiB\n", 1);
    expect_output(&shell, " 10 256 KiB 2 512 KiB 0 0 B\n", 1);
    expect_output(&shell, " 4 MiB 88.9% 1 4 weights\n 512 KiB 11.1% 2 3-4 gradients\n", 1);
}

Test(mem, prints_totals_bins_and_holders)
{
    write_pool(0);
    expect_tables("verbena mem dump | tr -s ' '");
}

/* Such a pool as version 0.1.0 wrote it, which every later version must read. */
Test(sample_dump, is_still_read)
{
    expect_tables("verbena mem " SAMPLE " | tr -s ' '");
    shell_run(&shell, "verbena mem --svg " SAMPLE, 0);
    expect_output(&shell, "over the last 5 allocations and frees, from 0 to 5 MiB", 1);
}

Test(mem, names_the_owner_and_explains_the_padding)
{
    write_pool(0);
    shell_run(&shell, "verbena mem dump", 0);
    expect_output(&shell, "rank 7 on <n>?, in generation 0 (member 00000000000000ab)\n", 1);
    shell_run(&shell, "verbena mem dump --svg | grep -e padding -e verbena_pool", 0);
    expect_output(&shell, "verbena_pool: rank 7 on &#60;n&#62;?, ", 1);
    expect_output(&shell, ">1 MiB</text>", 1);
    expect_output(&shell, "(pale: padding beyond the request)", 1);
}

Test(mem_folder, lists_a_jobs_dumps_by_rank)
{
    shell_run(&shell,
              "folder=$(mktemp -d) && trap 'rm -r $folder' EXIT && "
              "VERBENA_MEMORY_DUMP=$folder verbena perf allreduce --np 2 -b 8 -e 8 -n 1 >/dev/null "
              "&& cp " SAMPLE " $folder/0.memory_dump.pb && echo >$folder/notes && "
              "verbena mem $folder | sed \"s/ $(uname -n) / HOST /\" | awk '{print $1, $2}' && "
              "echo junk >$folder/bad.memory_dump.pb && verbena mem $folder",
              1);
    expect_output(&shell, "rank host\n0 HOST\n1 HOST\n- -\n", 1);
    expect_output(&shell, "bad.memory_dump.pb: it is cut short", 1);
    expect_output(&shell, "-final.memory_dump.pb\n", 2);
    expect_output(&shell, "1 of 4 dumps could not be read", 1);
}

Test(mem, the_picture_stays_small_however_many_chunks)
{
    write_pool(20000);
    shell_run(&shell,
              "verbena mem --svg dump >other && test $(wc -c <other) -lt 300000 &&"
              "grep -o -e '</tspan> at 0x' -e '>weights</text>' -e '^</svg>' other",
              0);
    expect_output(&shell, "at 0x", 3);
    expect_output(&shell, "weights", 2);
    expect_output(&shell, "</svg>", 1);
}

Test(mem, names_from_any_file_stay_text)
{
    write_chunk(0, 1, "<b>&'\033[2J\n\377\342\200\256é\342\200\254");
    shell_run(&shell, "verbena mem dump", 0);
    expect_output(&shell, "<b>&'?[2J???é?\n", 2);
    shell_run(&shell, "verbena mem dump --svg", 0);
    expect_output(&shell, "&#60;b&#62;&#38;&#39;?[2J???é?<", 4);
    expect_output(&shell, "<b>", 0);
}

static void expect_refusal(const char *script, const char *cause)
{
    shell_run(&shell, script, 1);
    expect_output(&shell, cause, 1);
    expect_output(&shell, "\n", 1);
}

Test(mem, refuses_what_is_no_dump)
{
    write_pool(0);
    expect_refusal("verbena mem missing", "missing: cannot open it: No such file");
    expect_refusal("verbena mem .", ". has no *.memory_dump.pb");
    expect_refusal("verbena mem . --svg", "--svg draws one dump");
    expect_refusal("verbena mem /dev/null", "empty");
    expect_refusal("echo '{\"chunk\": []}' | verbena mem /dev/stdin", "not a binary");
    expect_refusal("head -c 100 dump | verbena mem --svg /dev/stdin", "cut short");
    expect_refusal("head -c 36 dump | verbena mem /dev/stdin", "cut short"); /* between fields */
    expect_refusal("truncate -s 1T other; verbena mem other", "larger than 128 MiB");
    /* A quarter of a million empty chunks. */
    expect_refusal("yes | head -c 500000 | tr 'y\\n' '\\32\\0' >other; verbena mem other",
                   "not a binary");

    static const int64_t sizes[] = {0, -1, INT64_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        write_chunk(0, sizes[i], "");
        expect_refusal("verbena mem dump", "damaged: chunk 1");
    }
    write_chunk(UINT64_MAX, 256, "");
    expect_refusal("verbena mem dump --svg", "damaged: chunk 1");
}

Test(mem, explains_its_usage)
{
    shell_run(&shell, "verbena mem --help", 0);
    expect_output(&shell, "usage: verbena mem [OPTION...] FILE", 1);
    shell_run(&shell, "verbena mem", 2);
    shell_run(&shell, "verbena mem dump --png", 2);
    shell_run(&shell, "verbena mem dump --svg out.svg", 2);
    expect_output(&shell, "stdout", 1);
}
