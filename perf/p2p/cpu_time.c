#include "perf/p2p/cpu_time.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* Of the first line of /proc/stat. The guests' times, which follow, are counted in these already.
 */
enum { COLUMN_IDLE = 3, COLUMN_IOWAIT = 4, COLUMN_COUNT = 8 };

vb_status cpu_time_read(struct cpu_time *time)
{
    char line[512];
    FILE *file = fopen("/proc/stat", "re");
    bool has_line = file && fgets(line, sizeof line, file);
    if (file)
        fclose(file);
    if (!has_line)
        return FAIL(VB_ERR_SYSTEM, "--cpu_util: cannot read /proc/stat: %m");
    *time = (struct cpu_time){0};
    char *next = line + strcspn(line, " ");
    for (int column = 0; column < COLUMN_COUNT; column++) {
        uint64_t ticks = strtoull(next, &next, 10);
        time->all += ticks;
        time->idle += column == COLUMN_IDLE || column == COLUMN_IOWAIT ? ticks : 0;
    }
    return VB_OK;
}

double cpu_time_busy(struct cpu_time before, struct cpu_time after)
{
    double all = (double)after.all - (double)before.all;
    double idle = (double)after.idle - (double)before.idle;
    return all > 0 ? 100 * (1 - MIN(MAX(idle / all, 0), 1)) : 0;
}
