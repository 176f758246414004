/* The connections of `verbena status`, each of which waits for one Report. */
#pragma once

#include "base/connection.h"
#include "proto/membership.pb-c.h"

struct status_requests {
    struct loop *loop;
    struct list waiting;
    struct list answered; /* they stay until the asker hangs up, so that the report can leave */
    struct timer timer;
    /* A request has waited for 500 ms. This must call status_requests_answer. */
    void (*overdue)(void *owner);
    void *owner;
};

void status_requests_init(struct status_requests *requests, struct loop *loop,
                          void (*overdue)(void *owner), void *owner);
void status_requests_close(struct status_requests *requests);

/* Takes over the connection. */
void status_requests_add(struct status_requests *requests, struct connection *connection);
/* Sends the report to all that wait. */
void status_requests_answer(struct status_requests *requests, const Verbena__Report *report);
