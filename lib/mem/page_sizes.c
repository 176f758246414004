#include "mem/page_sizes.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/fd.h"

/* The kernel's PAGEMAP_SCAN, which older headers lack. */
struct page_scan {
    uint64_t size, flags, start, end, stopped_at;
    uint64_t runs, runs_max, pages_max;
    uint64_t inverted, required, any_of, reported; /* sets of categories */
};
#define REQUEST_SCAN _IOWR('f', 16, struct page_scan)
#define CATEGORY_HUGE (1 << 6)

#define RUNS_MAX 64

/* The scan lists runs of other pages, and stops short of the end once it has found too many. */
bool is_on_huge_pages(const void *start, size_t bytes, size_t small_bytes)
{
    size_t page = getpagesize();
    uint64_t runs[RUNS_MAX][3];
    struct page_scan scan = {.size = sizeof scan,
                             .start = (uintptr_t)start / page * page,
                             .end = round_up((uintptr_t)start + bytes, page),
                             .runs = (uintptr_t)runs,
                             .runs_max = RUNS_MAX,
                             .pages_max = small_bytes / page + 1,
                             .inverted = CATEGORY_HUGE,
                             .required = CATEGORY_HUGE};
    int pagemap = fd_own(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    int count = ioctl(pagemap, REQUEST_SCAN, &scan);
    fd_close(&pagemap);
    return count >= 0 && scan.stopped_at == scan.end;
}
