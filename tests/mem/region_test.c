/* How a region is made, and how that fails. */
#include "mem/region.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mman.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "mem/host.h"
#include "tests/mem/helpers.h"
#include "tests/support/job.h"
#include "tests/support/steady.h"

TestSuite(region, .timeout = 120);

static const struct pool_options huge = {.huge_pages = true};

static size_t huge_bytes_at(const void *base)
{
    size_t kib = 0;
    bool inside = false;
    FILE *smaps = fopen("/proc/self/smaps", "re");
    for (char line[512], *end; fgets(line, sizeof line, smaps);) {
        uintptr_t start = strtoull(line, &end, 16);
        if (*end == '-')
            inside = start == (uintptr_t)base;
        else if (inside && (strstr(line, "ShmemPmdMapped:") || strstr(line, "_Hugetlb:")))
            kib += strtoull(strchr(line, ':') + 1, NULL, 10);
    }
    fclose(smaps);
    return kib * KIB;
}

Test(region, is_aligned_sealed_and_populated)
{
    struct pool_span region;
    struct stat info;
    assert_ok(region_create(&huge, 3 * MIB + 256, &region));
    cr_assert_eq((uintptr_t)region.base % HUGE_PAGE, 0);
    cr_assert_eq(fstat(region.fd, &info), 0);
    cr_assert_geq((size_t)info.st_blocks * 512, region.bytes);
    cr_assert(ftruncate(region.fd, 0) && errno == EPERM);
    cr_assert(ftruncate(region.fd, 8 * MIB) && errno == EPERM);
    cr_assert(fcntl(region.fd, F_GETFD) & FD_CLOEXEC);
    region_close(&region);
}

Test(region, has_huge_pages_where_the_kernel_offers_them)
{
    struct pool_span region;
    assert_ok(region_create(&(struct pool_options){0}, HUGE_PAGE, &region));
    bool offered = madvise(region.base, HUGE_PAGE, MADV_COLLAPSE) == 0;
    region_close(&region);

    assert_ok(region_create(&huge, 8 * MIB, &region));
    memset(region.base, 1, region.bytes);
    cr_assert_geq(huge_bytes_at(region.base), offered ? 8 * MIB : 0);
    region_close(&region);
}

Test(region, a_missing_numa_node_is_harmless)
{
    struct pool_span region;
    for (int node = 1000; node < 3000; node += 1000) {
        assert_ok(region_create(&(struct pool_options){.numa_node = node}, MIB, &region));
        region_close(&region);
    }
}

Test(region, more_than_the_host_has_is_refused)
{
    struct pool_span region;
    int descriptors = count_descriptors();
    size_t bytes = round_up(2 * host_memory_read(NULL).total, HUGE_PAGE) + 256;
    assert_fails(region_create(&huge, bytes, &region), VB_ERR_NOMEM, "available");
    cr_assert_eq(count_descriptors(), descriptors);
}

Test(region, a_file_size_limit_gives_an_error_and_no_signal)
{
    struct pool_span region;
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, limit.rlim_max});
    vb_status status = region_create(&huge, HUGE_PAGE, &region);
    setrlimit(RLIMIT_FSIZE, &limit);
    assert_fails(status, VB_ERR_NOMEM, "ulimit -f");
}

static bool fixed_mappings_fail;
static char *neighbour;
/* The next mapping of this size lasts from one meeting of the ranks to the next. */
static atomic_size_t stalled_bytes;

/* The linker sends the library's mmap here. A fixed mapping fails as the kernel's can: the range is
 * left free, and then another thread gets it. Any other is kept off a huge page's boundary. */
// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t offset);
void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t offset);
void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    if (bytes == stalled_bytes) {
        stalled_bytes = 0;
        job_meet();
        job_meet();
    }
    if (!fixed_mappings_fail || fd < 0)
        return __real_mmap(at, bytes, protection, flags, fd, offset);
    if (!(flags & MAP_FIXED)) {
        char *room = __real_mmap(NULL, 2 * bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        room += (uintptr_t)room % HUGE_PAGE ? 0 : getpagesize();
        return __real_mmap(room, bytes, protection, flags | MAP_FIXED, fd, offset);
    }
    neighbour = __real_mmap(at, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    errno = ENOMEM;
    return MAP_FAILED;
}
// NOLINTEND(bugprone-reserved-identifier)

Test(region, a_failed_mapping_leaves_other_threads_mappings_alone)
{
    struct pool_span region;
    fixed_mappings_fail = true;
    assert_fails(region_create(&(struct pool_options){0}, HUGE_PAGE, &region), VB_ERR_NOMEM,
                 "cannot map");
    cr_assert(neighbour);
    cr_assert_eq(msync(neighbour, 1, MS_ASYNC), 0, "it has been unmapped");
}

/* The send calls for a link, which rank 0 can only accept if it leaves its engine's lock free. */
JOB(preallocation, keeps_no_rank_from_answering, .ranks = 2, .joins_itself = true,
    .settings = "0:VERBENA_POOL_PREALLOCATE=1")
{
    char fraction[32];
    snprintf(fraction, sizeof fraction, "%.15f",
             2 * (3.0 * MIB - KIB) / (double)host_memory_read(NULL).total);
    setenv("VERBENA_POOL_FRACTION", fraction, 1);
    stalled_bytes = rank == 0 ? 3 * MIB : 0;
    comm = job_join();
    CHECK_EQ(stalled_bytes, 0);
    if (rank == 1) {
        job_meet();
        MUST(vb_send(comm, NULL, 0, VB_U8, 0, 0, NULL, NULL));
        while (!counters_of(comm).links)
            sleep_ms(1);
        job_meet();
    }
    MUST(vb_finalize(comm));
}
