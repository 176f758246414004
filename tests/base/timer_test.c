#include <criterion/criterion.h>

#include "base/loop.h"
#include "base/timer.h"

#define TIMERS 500

static struct timer all[TIMERS];
static int64_t expected[TIMERS], latest;

static void check_order(struct timer *timer, int64_t now)
{
    cr_assert_eq(timer->due, expected[timer - all]);
    cr_assert(timer->due >= latest && timer->due <= now);
    latest = timer->due;
    expected[timer - all] = NEVER;
}

Test(timers, expire_once_and_in_order_however_they_are_moved)
{
    struct timers timers = {0};
    uint64_t random = 1;
    for (int i = 0; i < TIMERS; i++) {
        all[i].expired = check_order;
        expected[i] = NEVER;
    }
    for (int64_t now = 0; now < 2000; now++) {
        for (int change = 0; change < 10; change++) {
            random = hash_mix(random, 1);
            size_t i = random % TIMERS;
            expected[i] = (random >> 20) % 5 ? now + (int64_t)(random >> 32) % 100 : NEVER;
            timers_set(&timers, &all[i], expected[i]);
        }
        timers_run(&timers, now);
        int64_t next = NEVER;
        for (int i = 0; i < TIMERS; i++) {
            next = MIN(next, expected[i]);
            if (timer_is_set(&timers, &all[i]) != (expected[i] != NEVER))
                cr_assert_fail("timer %d", i);
        }
        cr_assert(next > now && next == timers_next(&timers));
    }
}

static void note_time(struct timer *timer, int64_t now)
{
    latest = now;
}

Test(timers, end_a_loops_sleep, .timeout = 60)
{
    struct loop loop;
    struct timer timer = {note_time};
    cr_assert_eq(loop_open(&loop), VB_OK);
    int64_t due = clock_after_ms(5);
    loop_set_timer(&loop, &timer, due);
    loop_run(&loop, NEVER, NULL);
    cr_assert_geq(latest, due);
    loop_close(&loop);
}
