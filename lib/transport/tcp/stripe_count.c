#include "transport/tcp/stripe_count.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include "base/clock.h"

#define LOOK_INTERVAL (10 * MILLISECOND)
/* The kernel counts busy time in ticks of up to 10 ms. */
#define SAMPLE_US_MIN 100000
#define SAMPLE_BYTES_MIN (4 * MIB)

#define SKIPPED_SAMPLES_MIN 16U
#define SKIP_DOUBLINGS_MAX 10

/* To leave the one connection, the gain must be beyond doubt. After that, more cost little. */
static bool has_gained(const struct stripe_count *count, uint64_t rate)
{
    uint64_t before = count->rate_before_trial;
    return rate > before + before / (count->wanted == 2 ? 2 : 8);
}

static void change(struct stripe_count *count, unsigned wanted)
{
    count->is_trial = wanted > count->wanted;
    count->wanted = wanted;
    count->has_settled = false;
}

void stripe_count_learn(struct stripe_count *count, struct flow_sample sample)
{
    if (!count->has_settled) {
        count->has_settled = true;
    } else if (count->is_trial && !has_gained(count, sample.bytes_per_ms)) {
        count->samples_to_skip = SKIPPED_SAMPLES_MIN << count->failed_trials;
        count->failed_trials = MIN(count->failed_trials + 1, SKIP_DOUBLINGS_MAX);
        change(count, count->wanted / 2);
    } else if (count->samples_to_skip) {
        count->samples_to_skip--;
    } else if (sample.has_backlog && count->wanted < TCP_STRIPES_MAX) {
        count->rate_before_trial = sample.bytes_per_ms;
        change(count, 2 * count->wanted);
    } else {
        count->is_trial = false;
    }
}

bool flow_meter_is_due(struct flow_meter *meter)
{
    int64_t now = clock_now();
    if (now < meter->next_look)
        return false;
    meter->next_look = now + LOOK_INTERVAL;
    return true;
}

/* Before Linux 4.10 the busy time stays 0, so there is never a sample. */
bool flow_meter_read(struct flow_meter *meter, const int *sockets, unsigned count,
                     struct flow_sample *sample)
{
    struct flow_meter next = *meter;
    uint64_t bytes = 0, busy_us = 0;
    bool has_backlog = false;
    for (unsigned i = 0; i < count; i++) {
        struct tcp_info info = {0};
        getsockopt(sockets[i], IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        next.bytes_acked[i] = info.tcpi_bytes_acked;
        next.busy_us[i] = info.tcpi_busy_time;
        /* Both wrap round if the mark is another socket's, which ends that sample at once. */
        bytes += next.bytes_acked[i] - meter->bytes_acked[i];
        busy_us = MAX(busy_us, next.busy_us[i] - meter->busy_us[i]);
        has_backlog |= info.tcpi_notsent_bytes > 0;
    }
    if (bytes < SAMPLE_BYTES_MIN || busy_us < SAMPLE_US_MIN)
        return false;
    *meter = next;
    *sample = (struct flow_sample){1000 * bytes / busy_us, has_backlog};
    return true;
}
