/* The format wants all lines of a metric together, so each metric goes through all ranks. */
#include "tools/metrics/exposition.h"

#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "base/names.h"
#include "base/printable.h"
#include "base/text.h"

#define NAME_PREFIX "verbena_"
#define LABELS_MAX (4 * SETTING_TEXT_MAX)

static const char *const kind_names[METERED_KINDS] = {"collective", "message"};

/* One metric of one rank. */
struct series {
    FILE *stream;
    const char *name;
    const struct metrics_page *page;
    char labels[LABELS_MAX];
};

/* ---- Lines ---- */

/* Whatever a user put in the value, it stays inside its quotes. */
static void add_label(struct series *series, const char *name, const char *value)
{
    char printable[SETTING_TEXT_MAX], escaped[2 * SETTING_TEXT_MAX], *end = escaped;
    printable_copy(printable, sizeof printable, value);
    for (const char *at = printable; *at; at++) {
        if (*at == '"' || *at == '\\')
            *end++ = '\\';
        *end++ = *at;
    }
    *end = '\0';
    text_append(series->labels, LABELS_MAX, "%s%s=\"%s\"", series->labels[0] ? "," : "", name,
                escaped);
}

/* A copy with one more label. */
static struct series with(struct series series, const char *name, const char *value)
{
    add_label(&series, name, value);
    return series;
}

static struct short_text decimal(uint64_t number)
{
    struct short_text text = {""};
    text_append(text.text, sizeof text.text, "%" PRIu64, number);
    return text;
}

static struct short_text hexadecimal(uint64_t id)
{
    struct short_text text = {""};
    text_append(text.text, sizeof text.text, "%016" PRIx64, id);
    return text;
}

static struct short_text seconds(double nanos)
{
    struct short_text text = {""};
    text_append(text.text, sizeof text.text, "%.15g", nanos / SECOND);
    return text;
}

static void put_line(const struct series *series, const char *suffix, struct short_text value)
{
    fprintf(series->stream, NAME_PREFIX "%s%s{%s} %s\n", series->name, suffix, series->labels,
            value.text);
}

static void put(struct series series, uint64_t value)
{
    put_line(&series, "", decimal(value));
}

static void put_histogram(struct series series, const struct histogram *histogram)
{
    uint64_t count = 0;
    for (int bucket = 0; bucket <= HISTOGRAM_BOUNDS; bucket++) {
        struct short_text bound = {"+Inf"};
        if (bucket < HISTOGRAM_BOUNDS)
            bound = seconds((double)histogram_bounds[bucket]);
        struct series line = with(series, "le", bound.text);
        count += histogram->counts[bucket];
        put_line(&line, "_bucket", decimal(count));
    }
    put_line(&series, "_sum", seconds(histogram->sum));
    put_line(&series, "_count", decimal(count));
}

/* ---- The metrics that have labels of their own ---- */

static void put_info(struct series series)
{
    put(with(series, "pid", decimal(series.page->member.pid).text), 1);
}

static void put_sent_bytes(struct series series)
{
    const vb_counters *counters = &series.page->counters;
    put(with(series, "transport", transport_names[TRANSPORT_SHM]), counters->shm_bytes);
    put(with(series, "transport", transport_names[TRANSPORT_VERBS]), counters->verbs_bytes);
    put(with(series, "transport", transport_names[TRANSPORT_TCP]), counters->tcp_bytes);
}

static void put_wait(struct series series)
{
    for (int kind = 0; kind < METERED_KINDS; kind++)
        put_histogram(with(series, "kind", kind_names[kind]), &series.page->operations[kind].wait);
}

static void put_transfer(struct series series)
{
    for (int kind = 0; kind < METERED_KINDS; kind++)
        put_histogram(with(series, "kind", kind_names[kind]),
                      &series.page->operations[kind].transfer);
}

static void put_failures(struct series series)
{
    for (int kind = 0; kind < METERED_KINDS; kind++)
        put(with(series, "kind", kind_names[kind]), series.page->operations[kind].failures);
}

static void put_oldest_pending(struct series series)
{
    for (int kind = 0; kind < METERED_KINDS; kind++) {
        int64_t since = series.page->operations[kind].pending_since;
        struct series line = with(series, "kind", kind_names[kind]);
        put_line(&line, "", seconds(since > 0 ? (double)MAX(clock_now() - since, 0) : 0));
    }
}

/* A rank that has not used a GPU has no lines for one. */
static void put_pools(struct series series, uint64_t host, uint64_t device)
{
    const struct pool_gauges *gauges = &series.page->pools[MEMORY_DEVICE];
    put(with(series, "memory", "host"), host);
    if (gauges->region_bytes || gauges->scratch_bytes)
        put(with(series, "memory", "device"), device);
}

static void put_pool_size(struct series series)
{
    const struct pool_gauges *pools = series.page->pools;
    put_pools(series, pools[MEMORY_HOST].region_bytes, pools[MEMORY_DEVICE].region_bytes);
}

static void put_pool_use(struct series series)
{
    const struct pool_gauges *pools = series.page->pools;
    put_pools(series, pools[MEMORY_HOST].bytes_in_use, pools[MEMORY_DEVICE].bytes_in_use);
}

static void put_scratch(struct series series)
{
    const struct pool_gauges *pools = series.page->pools;
    put_pools(series, pools[MEMORY_HOST].scratch_bytes + pools[MEMORY_PINNED].scratch_bytes,
              pools[MEMORY_DEVICE].scratch_bytes);
}

static void put_rail_bytes(struct series series)
{
    for_each_rail (rail, series.page->rails)
        put(with(series, "rail", rail->name), rail->sent_bytes);
}

static void put_rail_failures(struct series series)
{
    for_each_rail (rail, series.page->rails)
        put(with(series, "rail", rail->name), rail->failures);
}

static void put_rail_states(struct series series)
{
    for_each_rail (rail, series.page->rails)
        for (uint64_t state = 0; state < RAIL_STATES; state++)
            put(with(with(series, "rail", rail->name), "state", rail_state_name(state)),
                rail->state == state);
}

/* ---- All of them ---- */

#define WORD(field) .offset = offsetof(struct metrics_page, field)

static const struct metric {
    const char *name, *type, *help;
    void (*put)(struct series series); /* if NULL, it is the page's word at that offset */
    size_t offset;
} metrics[] = {
    {"rank_info", "gauge", "Always 1; its labels give the rank's process.", put_info},
    {"generation", "gauge", "The rank's generation, from 0.", WORD(member.generation)},
    {"world_size", "gauge", "The ranks in that generation.", WORD(member.size)},
    {"restarts_total", "counter", "Failures that the job has carried on from.",
     WORD(member.restarts)},
    {"steps_total", "counter", "Steps that vb_step_end has ended.", WORD(steps)},
    {"operations_total", "counter", "Operations that have succeeded.", WORD(counters.operations)},
    {"failed_operations_total", "counter", "Operations that have failed.", put_failures},
    {"oldest_pending_seconds", "gauge", "The age of the oldest operation that has not ended, or 0.",
     put_oldest_pending},
    {"wait_seconds", "histogram", "Time that operations waited for their peers to arrive.",
     put_wait},
    {"transfer_seconds", "histogram", "Time that operations moved and reduced data.", put_transfer},
    {"sent_bytes_total", "counter", "Payload sent.", put_sent_bytes},
    {"staged_bytes_total", "counter", "Payload copied through a slot or a bounce buffer.",
     WORD(counters.staged_bytes)},
    {"rail_sent_bytes_total", "counter", "Payload sent on an RDMA port.", put_rail_bytes},
    {"rail_failures_total", "counter", "Times that traffic had to leave the port.",
     put_rail_failures},
    {"rail_state", "gauge", "1 for the state that the port is in.", put_rail_states},
    {"pool_bytes", "gauge", "The size of the pool's regions.", put_pool_size},
    {"pool_used_bytes", "gauge", "What is allocated in the pool.", put_pool_use},
    {"scratch_bytes", "gauge", "The size of the library's own regions.", put_scratch},
};

static void put_heading(FILE *stream, const struct metric *metric)
{
    fprintf(stream, "# HELP " NAME_PREFIX "%s %s\n# TYPE " NAME_PREFIX "%s %s\n", metric->name,
            metric->help, metric->name, metric->type);
}

/* Prometheus keeps the label `job` for itself. */
static void put_rank(FILE *stream, const struct metric *metric, const struct metrics_page *page)
{
    const struct member_identity *member = &page->member;
    struct series series = {stream, metric->name, page};
    add_label(&series, "job_id", member->job);
    add_label(&series, "run", hexadecimal(member->run).text);
    add_label(&series, "rank", decimal(member->rank).text);
    add_label(&series, "member", hexadecimal(member->id).text);
    add_label(&series, "host", member->host);
    if (metric->put) {
        metric->put(series);
        return;
    }
    uint64_t word;
    memcpy(&word, (const char *)page + metric->offset, sizeof word);
    put(series, word);
}

void exposition_write(FILE *stream, const struct metrics_page *pages, size_t count)
{
    put_heading(stream, &(struct metric){"ranks", "gauge", "The ranks found on this host."});
    fprintf(stream, NAME_PREFIX "ranks %zu\n", count);
    for (size_t metric = 0; count && metric < COUNT_OF(metrics); metric++) {
        put_heading(stream, &metrics[metric]);
        for (size_t rank = 0; rank < count; rank++)
            put_rank(stream, &metrics[metric], &pages[rank]);
    }
}
