#include "tools/stats/print.h"

#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"

static struct short_text duration(double nanos)
{
    struct short_text text = {""};
    if (nanos < MILLISECOND)
        text_append(text.text, sizeof text.text, "%.1f us", nanos / MICROSECOND);
    else if (nanos < 10 * SECOND)
        text_append(text.text, sizeof text.text, "%.1f ms", nanos / MILLISECOND);
    else
        text_append(text.text, sizeof text.text, "%.1f s", nanos / SECOND);
    return text;
}

static struct short_text bandwidth(const struct totals *totals)
{
    struct short_text text = {"-"};
    if (totals_bandwidth(totals) > 0)
        snprintf(text.text, sizeof text.text, "%.3f", totals_bandwidth(totals));
    return text;
}

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static void print_run(const struct summary *summary)
{
    const struct folder *folder = summary->folder;
    const struct member *first = folder->members;
    printf("Run %016" PRIx64 "%s%s: %d member%s, ", first->run, first->job[0] ? " of " : "",
           first->job, folder->count, plural(folder->count));
    if (summary->generations > 1)
        printf("%" PRIu64 " generations, ", summary->generations);
    printf("%" PRIu64 " step%s, %" PRIu64 " operation%s in %s\n", summary->step_count,
           plural(summary->step_count), summary->calls, plural(summary->calls),
           duration(summary->last_time - folder->origin).text);
    if (summary->failed)
        printf("%" PRIu64 " of them failed.\n", summary->failed);
    if (folder->count < summary->most_ranks)
        printf("Only %d of %d ranks have a file here, and only they can be named.\n", folder->count,
               summary->most_ranks);
    if (folder->is_trimmed)
        puts("Older records were removed, to keep to VERBENA_STEP_STATS_LIMIT.");
    if (summary->dropped)
        printf("%" PRIu64 " records were dropped, because they could not be written in time.\n",
               summary->dropped);
}

static void print_heading(const char *title, size_t shown, uint64_t count)
{
    printf("\n%s", title);
    if (shown < count)
        printf(" (the %zu longest of %" PRIu64 "; --all shows all)", shown, count);
    putchar('\n');
}

static const char *shown_group(const char *name)
{
    return name[0] ? name : "(unnamed)";
}

static void print_groups(const struct summary *summary)
{
    size_t shown = MIN(summary->group_count, summary->rows_max);
    print_heading("By group, for all ranks together", shown, summary->group_count);
    printf("%10s %9s %7s %10s %10s %10s %9s  %s\n", "bytes", "calls", "failed", "queue", "wait",
           "transfer", "bus GB/s", "group");
    for (size_t i = 0; i < shown; i++) {
        const struct totals *totals = &summary->groups[i]->totals;
        printf("%10s %9" PRIu64 " %7" PRIu64 " %10s %10s %10s %9s  %s\n",
               text_bytes(totals->bytes).text, totals->calls, totals->failed,
               duration(totals->queue).text, duration(totals->wait).text,
               duration(totals->transfer).text, bandwidth(totals).text,
               shown_group(summary->groups[i]->name));
    }
}

/* The last columns. The group has one only if some group has a name. */
static void print_names(int group_width, const char *group, const char *name)
{
    if (group_width)
        printf("  %-*s", name[0] ? group_width : 0, group);
    printf("%s%s\n", name[0] ? "  " : "", name);
}

static void print_operations(const struct summary *summary)
{
    size_t shown = MIN(summary->operation_count, summary->rows_max);
    int group_width = 0;
    for (size_t i = 0; summary->has_group_names && i < shown; i++)
        group_width = MAX(group_width, (int)strlen(shown_group(summary->operations[i]->group)));
    group_width = group_width ? MAX(group_width, (int)strlen("group")) : 0;
    print_heading("By operation, for a mean call", shown, summary->operation_count);
    printf("%-14s %10s %9s %7s %10s %10s %10s %9s%s", "operation", "size", "calls", "failed",
           "queue", "wait", "transfer", "bus GB/s", summary->has_gpu ? " memory" : "");
    print_names(group_width, "group", "name");
    for (size_t i = 0; i < shown; i++) {
        const struct operation_row *row = summary->operations[i];
        const struct totals *totals = &row->totals;
        const char *memory = !summary->has_gpu ? ""
                             : row->is_rest    ? "      -"
                             : row->on_device  ? " device"
                                               : "   host";
        printf("%-14s %10s %9" PRIu64 " %7" PRIu64 " %10s %10s %10s %9s%s", row->type,
               row->is_rest ? "-" : text_bytes(row->bytes).text, totals->calls, totals->failed,
               duration(totals->queue / totals->calls).text,
               duration(totals->wait / totals->calls).text,
               duration(totals->transfer / totals->calls).text, bandwidth(totals).text, memory);
        print_names(group_width, row->is_rest ? "-" : shown_group(row->group), row->name);
    }
}

static void print_steps(const struct summary *summary)
{
    print_heading("By step, for a mean rank", summary->kept_steps, summary->step_count);
    printf("%10s %10s %9s %7s %10s %10s %9s  %s\n", "step", "time", "calls", "failed", "wait",
           "transfer", "bus GB/s", "waited for");
    for (size_t i = 0; i < summary->kept_steps; i++) {
        const struct step_row *step = &summary->steps[i];
        const struct blame *worst = step_row_worst(step);
        int members = MAX(step->ends, 1);
        printf("%10" PRIu64 " %10s %9" PRIu64 " %7" PRIu64 " %10s %10s %9s", step->number,
               step->ends ? duration(step_row_time(step)).text : "unfinished", step->totals.calls,
               step->totals.failed, duration(step->totals.wait / members).text,
               duration(step->totals.transfer / members).text, bandwidth(&step->totals).text);
        if (worst->member)
            printf("  rank %d, %s", worst->rank, duration(worst->delay).text);
        putchar('\n');
    }
}

static void print_members(const struct summary *summary)
{
    bool transfers = false;
    for (int i = 0; i < summary->folder->count; i++)
        transfers |= summary->members[i].transfers != 0;
    printf("\nBy member, in all\n%5s %-16s %9s %10s %10s %14s", "rank", "member", "steps", "waited",
           "came last", "others waited");
    if (transfers)
        printf(" %10s %10s", "sent", "received");
    if (summary->has_gpu)
        printf(" %10s %12s", "pool peak", "device peak");
    puts("  host");
    for (int i = 0; i < summary->folder->count; i++) {
        const struct member *member = &summary->folder->members[i];
        const struct member_row *row = &summary->members[i];
        printf("%5d %016" PRIx64 " %9" PRIu64 " %10s %10" PRIu64 " %14s", member->rank, member->id,
               row->steps, duration(row->wait).text, row->late, duration(row->delay).text);
        if (transfers)
            printf(" %10s %10s", text_bytes(row->sent_bytes).text,
                   text_bytes(row->received_bytes).text);
        if (summary->has_gpu)
            printf(" %10s %12s", text_bytes(row->pool_peak[EVENT_HOST_POOL]).text,
                   text_bytes(row->pool_peak[EVENT_DEVICE_POOL]).text);
        printf("  %s\n", member->host);
    }
}

static void print_rails(const struct summary *summary)
{
    bool has_heading = false;
    for (int i = 0; i < summary->folder->count; i++) {
        const struct member *member = &summary->folder->members[i];
        for_each_rail (rail, summary->members[i].rails) {
            if (!has_heading)
                printf("\nBy rail, in all\n%5s %-16s %10s %9s %-10s %s\n", "rank", "rail", "sent",
                       "failures", "last state", "host");
            has_heading = true;
            printf("%5d %-16s %10s %9" PRIu64 " %-10s %s\n", member->rank, rail->name,
                   text_bytes(rail->sent_bytes).text, rail->failures, rail_state_name(rail->state),
                   member->host);
        }
    }
}

static void print_straggler(const struct summary *summary)
{
    const struct folder *folder = summary->folder;
    int straggler = summary_straggler(summary);
    if (straggler < 0) {
        puts("\nNo straggler: no rank stands out for making the others wait.");
        return;
    }
    const struct member *member = &folder->members[straggler];
    const struct member_row *worst = &summary->members[straggler];
    double all = 0;
    for (int i = 0; i < folder->count; i++)
        all += summary->members[i].delay;
    printf("\nStraggler: rank %d (on %s, member %016" PRIx64 "). The others waited ", member->rank,
           member->host, member->id);
    if (worst->steps)
        printf("%s a step for it, ", duration(worst->delay / worst->steps).text);
    printf("%s %s, which is %.0f%% of all waiting for a late rank.\n", duration(worst->delay).text,
           worst->steps ? "in all" : "for it", 100 * worst->delay / all);
}

void summary_print(const struct summary *summary)
{
    print_run(summary);
    if (summary->has_group_names)
        print_groups(summary);
    if (summary->operation_count)
        print_operations(summary);
    if (summary->kept_steps)
        print_steps(summary);
    print_members(summary);
    print_rails(summary);
    if (summary->operation_count)
        print_straggler(summary);
    else
        puts("\nNo operation was recorded. VERBENA_TRACE_LEVEL=hardware leaves them out.");
}
