/* What `verbena status` knows of the ranks. find.c fills it from this host's processes,
 * ask.c from the ranks' answers, and waits.c draws the conclusions. */
#pragma once

#include "base/connection.h"
#include "config/endpoint.h"
#include "config/settings.h"
#include "proto/membership.pb-c.h"

/* From a local member's environment. The ranks that it leads to share it. */
struct access {
    char token[SETTING_TEXT_MAX];
    struct endpoint store; /* its host is empty if unknown */
};

struct contact {
    struct list node;
    struct survey *survey;
    struct access *access;
    bool local; /* found on this host; it owns its access */

    uint64_t id;
    char job_name[SETTING_TEXT_MAX];
    char host[HOST_NAME_CAPACITY];
    int64_t pid;
    /* The latest generation that is known to list it. The size is 0 if there is none. */
    uint64_t job, generation;
    int rank, size;
    bool introduced; /* a report has given that generation's members */

    struct connection *call; /* while its answer is awaited */
    struct address address;
    int64_t deadline;
    Verbena__Report *report; /* without the generation's members; NULL if it gave none */
    char problem[256];       /* why not */
};

struct survey {
    struct list contacts;
    const char *job_name; /* NULL: any */
    int64_t patience_ms;
    struct loop loop;
    bool incomplete; /* memory ran out */
};

/* A blank contact, or NULL with the survey marked as incomplete. */
struct contact *survey_add(struct survey *survey, uint64_t id, struct access *access);
struct contact *survey_lookup(const struct survey *survey, uint64_t id);

/* Adds this user's live members on this host: with a pid, only that process or its descendants. */
vb_status survey_find(struct survey *survey, pid_t pid);
/* Adds those on this host that share a job with a contact. */
vb_status survey_find_rest_of_jobs(struct survey *survey);
/* Asks them for their reports, and also all the members that those name. */
vb_status survey_ask(struct survey *survey);
void survey_clear(struct survey *survey);

/* One job's contacts: the members of its latest generation by rank, then those that were dropped,
 * then those that wait to join. */
struct job_view {
    struct contact **contacts;
    int count, members;
};

/* Marks, in an array with an entry for each member, those that the member at `index` waits for. */
void job_find_awaited(const struct job_view *job, int index, bool *awaited);
/* The operation that it has been in for longest, or NULL. */
const Verbena__Activity *contact_operation(const struct contact *contact);
