/* A rank's side of the control connection. It runs on the service loop, under the session's lock.
 *
 * A rank that sees a fault reports it and waits for the hub's verdict, which is the first fault
 * that anyone reported. So no rank blames a peer that only gave up because of a third. */
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "control/inquiry.h"

struct control;

/* A group's recent calls, for an inquiry. */
struct recollection {
    uint64_t latest;
    size_t count;
    struct {
        uint64_t sequence, call_hash;
        char text[CALL_TEXT_MAX];
    } calls[INQUIRY_CALLS];
};

struct control_handler {
    void (*changed)(struct control *control); /* its state has */
    /* The last calls up to that one, oldest first; false if there is no such group here. */
    bool (*recall)(struct control *control, uint64_t group, uint64_t sequence,
                   struct recollection *recollection);
    void (*found)(struct control *control, uint64_t group, uint64_t sequence,
                  const char *absentees);
};

enum control_state {
    CONTROL_JOINING,
    CONTROL_RUNNING,
    CONTROL_LEAVING,
    CONTROL_LEFT,
    CONTROL_FAILING, /* it waits for the verdict; nothing may succeed any more */
    CONTROL_FAILED,
};

struct control {
    enum control_state state;
    bool joined;                /* all ranks have, whatever has happened since */
    vb_status status;           /* with `cause`, once it has failed */
    char cause[ERROR_TEXT_MAX]; /* it outlasts the generation, for Work that is waited for later */
    int evicted;                /* the rank that was given up for lost, or -1 */
    int suspects[SUSPECTS_MAX]; /* others that have probably gone with it */
    size_t suspect_count;

    const struct control_handler *handler;
    const struct roster *roster;
    const struct settings *settings;
    struct loop *loop;
    struct connection *connection; /* NULL in a group of one */
    int64_t last_beat, root_cause_deadline;
    bool was_away; /* for longer than the others wait */
    /* What to add to CLOCK_REALTIME to get rank 0's. It is kept up only if steps are recorded. */
    int64_t clock_offset;
    int64_t clock_round_trip; /* of the sample that gave it */
    unsigned clock_samples;
    struct coordinator coordinator; /* on rank 0 */
};

/* Starts to join the roster's generation. If `readiness` is an error, all ranks fail with the last
 * error. */
void control_join(struct control *control, struct loop *loop, const struct roster *roster,
                  const struct settings *settings, const struct control_handler *handler,
                  vb_status readiness);
void control_leave(struct control *control);
/* Safe on a zeroed struct. */
void control_close(struct control *control);

/* Reports the last error, unless a failure is known already. */
void control_report(struct control *control, vb_status status);
/* For a rank that is known to have died. */
void control_report_death(struct control *control, int rank);
/* Takes another rank's verdict, unless there is one. */
void control_take_relayed_failure(struct control *control, Verbena__Failure failure);
/* The verdict, as other ranks should hear it. It points into the struct. */
Verbena__Failure control_root_cause(struct control *control);
/* Fails what is still pending, after all ranks have left. The last error is the cause. */
void control_dissolve(struct control *control);
/* NULL members mean the whole job. It ends in a failure, or in the handler's `found`. */
void control_inquire(struct control *control, uint64_t group, uint64_t sequence, int *members,
                     int member_count, int64_t patience_ms, bool urgent);

/* Sends heartbeats and acts on deadlines; gives the time to call it again. */
int64_t control_tick(struct control *control, int64_t now);
