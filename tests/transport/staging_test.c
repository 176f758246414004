/* The choice between ordinary and streaming stores, on made-up timings. */
#include <criterion/criterion.h>

#include "transport/shm/staging.h"

#define STREAMING 70
#define NEAR 35
#define FAR 250

/* How many of the copies stream, where ordinary stores cost that much. */
static int count_streamed(struct staging *staging, int copies, uint64_t ordinary)
{
    int streamed = 0;
    for (int i = 0; i < copies; i++) {
        bool streams = staging_streams(staging);
        staging_learn(staging, streams, streams ? STREAMING : ordinary);
        streamed += streams;
    }
    return streamed;
}

Test(staging, follows_the_peer_as_it_moves)
{
    struct staging staging = {0};
    cr_assert_leq(count_streamed(&staging, 640, NEAR), 11);
    cr_assert_geq(count_streamed(&staging, 640, FAR), 620);
    cr_assert_leq(count_streamed(&staging, 640, NEAR), 75);
}

Test(staging, is_not_swayed_by_one_interrupted_copy)
{
    struct staging staging = {0};
    count_streamed(&staging, 10, NEAR);
    count_streamed(&staging, 1, 100000);
    cr_assert_eq(count_streamed(&staging, 10, NEAR), 0);
}
