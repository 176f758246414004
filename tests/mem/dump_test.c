/* What a memory dump holds, and when its files are written. */
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/text.h"
#include "mem/pool.h"
#include "stats/dump.h"
#include "tests/mem/dumps.h"
#include "tests/mem/helpers.h"

JOB(dump, has_the_chunks_the_bins_the_history_and_the_totals, .ranks = 1)
{
    CHECK_EQ(take_dump(comm)->n_chunk, 0);
    CHECK(take_dump(comm)->stats->fragmentation_metric == 0);
    vb_pool *pool;
    void *hole = named(comm, MIB / 2, NULL), *weights;
    MUST(vb_pool_acquire(comm, &pool));
    MUST(vb_step_begin(comm, 7));
    MUST(vb_pool_alloc_named(pool, MIB / 2 - 10, "weights", &weights));
    MUST(vb_step_end(comm));
    vb_pool_release(pool);
    MUST(vb_free(comm, hole));

    const Tensorflow__MemoryDump *dump = take_dump(comm);
    const Tensorflow__MemChunk *used = chunk_at(dump, weights), *freed = chunk_at(dump, hole);
    CHECK_EQ(dump->n_chunk, 3);
    CHECK(used->in_use && used->bin == -1 && !strcmp(used->op_name, "weights"));
    CHECK(used->size == MIB / 2 && used->requested_size == MIB / 2 - 10);
    CHECK(used->step_id == 7 && used->action_count == 2);
    CHECK(!freed->in_use && freed->bin == 11 && freed->size == MIB / 2 && !freed->freed_at_count);

    CHECK_EQ(dump->n_bin_summary, 21);
    const Tensorflow__BinSummary *bin = dump->bin_summary[11];
    CHECK(bin->bin == 11 && bin->total_chunks_in_bin == 2 && bin->total_chunks_in_use == 1);
    CHECK(bin->total_bytes_in_bin == MIB && bin->total_bytes_in_use == MIB / 2);
    CHECK_EQ(dump->n_snap_shot, 3);
    CHECK(dump->snap_shot[1]->action_count == 2 && dump->snap_shot[1]->size == MIB);

    const Tensorflow__MemAllocatorStats *stats = dump->stats;
    CHECK(stats->num_allocs == 2 && stats->bytes_in_use == MIB / 2);
    CHECK(stats->peak_bytes_in_use == MIB && stats->largest_alloc_size == MIB / 2);
    CHECK(stats->fragmentation_metric == (float)(1.0 / 3));

    for (int i = 0; i < POOL_HISTORY; i++)
        MUST(vb_free(comm, named(comm, 1, NULL)));
    dump = take_dump(comm);
    CHECK_EQ(dump->n_snap_shot, POOL_HISTORY);
    CHECK_EQ(dump->snap_shot[0]->action_count, POOL_HISTORY + 4);
    CHECK_EQ(dump->snap_shot[0]->size, MIB / 2 + 256);
}

JOB(dump, keeps_regions_apart_even_if_they_touch, .ranks = 1)
{
    for (int i = 0; i < 4; i++)
        named(comm, 2 * MIB, NULL);
    const Tensorflow__MemoryDump *dump = take_dump(comm);
    int regions = 1;
    for (size_t i = 1; i < dump->n_chunk; i++)
        regions +=
            dump->chunk[i]->address != dump->chunk[i - 1]->address + dump->chunk[i - 1]->size;
    CHECK_EQ(regions, 3);
}

#define X15 "xxxxxxxxxxxxxxx"
#define X60 X15 X15 X15 X15

JOB(dump, names_stay_text, .ranks = 1)
{
    static const char *const names[][2] = {
        {"<a b='c'>&\"%n", "<a b='c'>&\"%n"},
        {"größe 重み 🙂", "größe 重み 🙂"},
        {"a\033[2J\r\n\t\177b", "a?[2J????b"},
        {"\302\233|\342\200\250|\357\277\277", "?|?|?"},       /* CSI, a new line, U+FFFF */
        {"\342\200\256|\342\200\254", "?|?"},                  /* an override, and its end */
        {"\377|\300\257|\355\240\200|\364\220\200\200", NULL}, /* not UTF-8 */
        {X60 "abcdef", X60 "abc"},
        {X60 "ab\303\251", X60 "ab?"},
        {NULL, ""},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        void *ptr = named(comm, 1, names[i][0]);
        const char *got = chunk_at(take_dump(comm), ptr)->op_name;
        CHECK_THAT(names[i][1] ? !strcmp(got, names[i][1]) : strspn(got, "?|") == strlen(got),
                   "name %zu became %s", i, got);
        MUST(vb_free(comm, ptr));
    }
}

JOB(dump, misuse_gives_clear_errors, .ranks = 1)
{
    void *data;
    size_t bytes;
    MUST_FAIL(VB_ERR_INVALID, vb_get_memory_dump(NULL, &data, &bytes), "comm is NULL");
    MUST_FAIL(VB_ERR_INVALID, vb_get_memory_dump(comm, NULL, &bytes), "data is NULL");
    MUST_FAIL(VB_ERR_INVALID, vb_get_memory_dump(comm, &data, NULL), "bytes is NULL");
    MUST_FAIL(VB_ERR_INVALID, vb_dump_memory(comm, NULL), "VERBENA_MEMORY_DUMP");
    MUST_FAIL(VB_ERR_SYSTEM, vb_dump_memory(comm, "/dev/full"), "/dev/full", "No space");
    MUST_FAIL(VB_ERR_SYSTEM, vb_dump_memory(comm, "/"), "Is a directory");
}

static char top[] = "/tmp/verbena-dump-XXXXXX";

/* Joins with a folder that does not exist yet, and a full pool. */
static vb_comm *join_with_folder(void)
{
    CHECK(mkdtemp(top) && chdir(top) == 0);
    setenv("VERBENA_MEMORY_DUMP", "new/dumps/", 1);
    setenv("VERBENA_POOL_LIMIT", "2M", 1);
    vb_comm *comm = job_join();
    named(comm, 2 * MIB, "hog");
    return comm;
}

static size_t count_files(const char *pattern)
{
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static const Tensorflow__MemoryDump *read_own(uint64_t member_id, const char *reason)
{
    char path[128];
    snprintf(path, sizeof path, "new/dumps/%016" PRIx64 "-%s.memory_dump.pb", member_id, reason);
    return read_dump(path);
}

JOB(dump, files_come_on_exhaustion_on_request_and_at_finalize, .ranks = 2, .joins_itself = true)
{
    comm = join_with_folder();
    vb_member self = {sizeof self};
    void *ptr;
    MUST(vb_get_member(comm, rank, &self));
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 1, &ptr), "exhausted;", "-exhausted-1.memory_dump.pb");
    CHECK(!strcmp(read_own(self.id, "exhausted-1")->chunk[0]->op_name, "hog"));
    MUST(vb_dump_memory(comm, "mine.pb"));
    CHECK_EQ(read_dump("mine.pb")->stats->bytes_in_use, 2 * MIB);

    for (int i = 0; i < 70; i++) {
        MUST_GIVE(VB_ERR_NOMEM, vb_alloc(comm, 1, &ptr));
        MUST(vb_dump_memory(comm, NULL));
    }
    CHECK_EQ(count_files("new/dumps/*-exhausted-*"), DUMPS_ON_EXHAUSTION);
    CHECK_EQ(count_files("new/dumps/*-requested-*"), DUMPS_ON_REQUEST);
    CHECK_EQ(read_own(self.id, "requested-70")->n_chunk, 1);
    MUST(vb_finalize(comm));
    CHECK_EQ(read_own(self.id, "final")->stats->bytes_in_use, 2 * MIB);
    CHECK(remove_tree(top));
}

static void fail_to_dump(vb_comm *comm, const char *cause)
{
    void *ptr;
    for (int i = 0; i < 3; i++) {
        MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 1, &ptr), "VERBENA_POOL_LIMIT");
        CHECK(!strstr(vb_last_error(), "memory_dump.pb"));
    }
    MUST(vb_finalize(comm));
    const char *warning = strstr(job_stderr(), "VERBENA_MEMORY_DUMP");
    CHECK(warning && strstr(warning, cause) && !strstr(warning + 1, "VERBENA_MEMORY_DUMP"));
}

JOB(dump, a_full_disk_costs_one_warning, .ranks = 1, .joins_itself = true)
{
    comm = join_with_folder();
    vb_member self = {sizeof self};
    MUST(vb_get_member(comm, 0, &self));
    MUST(vb_dump_memory(comm, NULL));
    for (int i = 1; i <= 3; i++) {
        char path[128] = "";
        text_append(path, sizeof path, "new/dumps/%016" PRIx64 "-exhausted-%d.memory_dump.pb",
                    self.id, i);
        CHECK_EQ(symlink("/dev/full", path), 0);
    }
    fail_to_dump(comm, "No space");
    CHECK_EQ(count_files("new/dumps/*-exhausted-*"), 0);
    CHECK(remove_tree(top));
}

JOB(dump, so_does_a_file_in_the_folders_place, .ranks = 1, .joins_itself = true)
{
    comm = join_with_folder();
    MUST(vb_dump_memory(comm, "new"));
    fail_to_dump(comm, "Not a directory");
    CHECK(remove_tree(top));
}

JOB(dump, a_limit_on_file_size_raises_no_signal, .ranks = 1, .joins_itself = true)
{
    comm = join_with_folder();
    struct rlimit before;
    CHECK_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
    CHECK_EQ(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16, before.rlim_max}), 0);
    vb_status status = vb_dump_memory(comm, NULL);
    CHECK_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);
    MUST_FAIL(VB_ERR_SYSTEM, status, "ulimit -f");
    MUST(vb_finalize(comm));
    CHECK(remove_tree(top));
}
