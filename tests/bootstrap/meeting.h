/* Runs a rendezvous with threads as ranks that have only a control plane, and keeps what each saw.
 */
#pragma once

#include <criterion/criterion.h>
#include <pthread.h>

#include "base/error.h"
#include "session/rendezvous.h"
#include "tests/support/port.h"

struct attendee {
    struct settings settings;
    int delay_ms;
    size_t info_unit;  /* rank r's member info is padded by (r % 5) times this many bytes */
    bool leaves_early; /* once the server has answered */
    void (*before_leaving)(struct control_plane *plane); /* with its lock */
    void (*prepare)(void);                               /* on its thread, after the delay */

    vb_status status;
    char error[ERROR_TEXT_MAX];
    struct rendezvous_addresses addresses;
    bool infos_are_right;
    pthread_t thread;
};

/* Ranks 0 to count - 1 of `size`, in memory that a forked child shares. It lasts for the test. */
struct attendee *meeting_plan(size_t count, int size, const char *endpoints);
void meeting_start(struct attendee *attendees, size_t count);
void meeting_finish(struct attendee *attendees, size_t count);
void meeting_run(struct attendee *attendees, size_t count);

void meeting_expect_success(const struct attendee *attendees, size_t count);
void meeting_expect_failure(const struct attendee *attendees, size_t count, vb_status status,
                            const char *words);
