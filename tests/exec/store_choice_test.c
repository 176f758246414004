/* The choice between ordinary and streaming stores, on made-up timings. */
#include <criterion/criterion.h>

#include "exec/store_choice.h"

#define BYTES 100000
#define STREAMING 70
#define NEAR 35
#define FAR 250

/* How many of the copies stream, where ordinary stores cost that much. */
static int count_streamed(struct store_choice *choice, int copies, uint64_t ordinary)
{
    int streamed = 0;
    for (int i = 0; i < copies; i++) {
        struct exec_task task = {.bytes = BYTES};
        store_choice_apply(choice, &task);
        task.duration = (int64_t)((task.operands.stream ? STREAMING : ordinary) * BYTES / 1000);
        store_choice_learn(choice, &task);
        streamed += task.operands.stream;
    }
    return streamed;
}

Test(store_choice, follows_the_peer_as_it_moves)
{
    struct store_choice choice = {0};
    cr_assert_leq(count_streamed(&choice, 640, NEAR), 11);
    cr_assert_geq(count_streamed(&choice, 640, FAR), 620);
    cr_assert_leq(count_streamed(&choice, 640, NEAR), 75);
}

Test(store_choice, is_not_swayed_by_one_interrupted_copy)
{
    struct store_choice choice = {0};
    count_streamed(&choice, 40, NEAR);
    count_streamed(&choice, 1, 100000);
    cr_assert_eq(count_streamed(&choice, 10, NEAR), 0);
}

Test(store_choice, is_not_swayed_by_the_page_faults_of_the_first_copies)
{
    struct store_choice choice = {0};
    count_streamed(&choice, 16, 100000);
    cr_assert_leq(count_streamed(&choice, 100, NEAR), 2);
}

Test(store_choice, finds_a_far_peer_soon)
{
    struct store_choice choice = {0};
    cr_assert_geq(count_streamed(&choice, 100, FAR), 60);
}
