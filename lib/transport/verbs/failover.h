/* Moving a link to another set of queue pairs: health.c decides when, and reconnect.c does it. */
#pragma once

#include "transport/verbs/traffic.h"

/* health.c */
/* For each generation, and at its end. The second waits for the link thread's step. */
void health_start(struct verbs *verbs);
void health_stop(struct verbs *verbs);
/* Around the link thread's work. The first tells whether it may begin. */
bool health_enter_step(struct verbs *verbs);
void health_leave_step(struct verbs *verbs);
/* The last error says why. The queue pair is NULL if no one rail is to blame. Without failover
 * these raise a fault. */
void health_lose_set(struct qp_set *set, const struct queue_pair *qp, vb_status status);
void health_lose_rail(struct rail *rail);
void health_lose_device(struct verbs_device *device);
/* Reads its devices' events first, since a call may meet the failure before they are read. */
bool health_has_lost_device(const struct qp_set *set);
/* For the outcome of a device's call whose work the next set would make up for. An error becomes
 * VB_OK if one of the set's devices has failed; the set is then broken. */
vb_status health_excuse(const struct qp_set *set, vb_status status);
void health_consider_widening(struct verbs_link *link);
/* For reconnect.c. */
uint64_t health_traffic(const struct verbs_link *link);
bool health_deserves_width(const struct verbs_link *link, uint64_t traffic);
enum rail_health health_of_rail(const struct verbs_link *link, unsigned rail);
/* For pair_rails. */
unsigned health_choose_shift(const struct verbs_link *link);
bool health_wants_exchange(struct verbs_link *link);
bool health_needs_change(struct verbs_link *link);
/* Whether it has waited long enough for a rail, and would take a socket. */
bool health_is_impatient(const struct verbs_link *link);
/* What an exchange has found, with a peer that is evidently alive. */
struct exchange_outcome {
    const struct qp_info_list *offer;
    unsigned passed_rails, failed_rails, unopened_rails; /* a bit for each of this rank's */
    unsigned postponed_rails;                            /* likewise: this end has not tried them */
    const char *refusal; /* what a device has refused this end, or "" */
    bool keeps_set, takes_socket, lacks_descriptors;
};
/* An error if the link must be given up. */
vb_status health_take_outcome(struct verbs_link *link, const struct exchange_outcome *outcome);
void health_note_change(struct verbs_link *link, const struct qp_set *next);
void health_note_resumption(struct verbs_link *link, uint32_t packets, uint32_t writes);

/* reconnect.c */
/* Has the link thread look whether the link has a step to take. */
void reconnect_request(struct verbs_link *link);
void reconnect_take_note(struct link *link, const void *note, size_t bytes, int socket);
void reconnect_on_step_due(struct timer *timer, int64_t now);
void reconnect_forget(struct verbs_link *link);
