/* verbena status: surveys the ranks, and sorts them into jobs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "tools/command.h"
#include "tools/flag_table.h"
#include "tools/status/show.h"

#define PATIENCE_MS 2000

enum { FLAG_JSON = FLAG_LONG_ONLY, FLAG_TIMEOUT };

struct request {
    const char *wanted; /* a process or a job; NULL: all */
    bool as_json;
    int64_t patience_ms;
};

/* Until a rank has a generation, only the name and the token tell its job. */
static bool share_job(const struct contact *one, const struct contact *other)
{
    if (one->size && other->size)
        return one->job == other->job;
    return !strcmp(one->job_name, other->job_name) &&
           !strcmp(one->access->token, other->access->token);
}

/* The order of a job_view. */
static int compare_contacts(const void *left, const void *right)
{
    const struct contact *one = *(struct contact *const *)left;
    const struct contact *other = *(struct contact *const *)right;
    if (!one->size || !other->size)
        return one->size || other->size ? other->size - one->size : COMPARE(one->pid, other->pid);
    if (one->generation != other->generation)
        return COMPARE(other->generation, one->generation);
    return COMPARE(one->rank, other->rank);
}

/* Moves the first contact's job to the front of the sorted contacts, and keeps the order. */
static struct job_view take_job(struct contact **contacts, int count)
{
    struct job_view job = {contacts};
    for (int i = 0; i < count; i++) {
        struct contact *contact = contacts[i];
        if (!share_job(contacts[0], contact))
            continue;
        memmove(contacts + job.count + 1, contacts + job.count,
                (i - job.count) * sizeof(struct contact *));
        contacts[job.count++] = contact;
        job.members += contact->size && contact->generation == contacts[0]->generation;
    }
    return job;
}

static vb_status describe_jobs(const struct survey *survey, json_t *jobs)
{
    int count = 0;
    list_for_each (contact, &survey->contacts, struct contact, node)
        count++;
    struct contact **contacts = heap_calloc(count + 1, sizeof(struct contact *));
    if (!contacts)
        return VB_ERR_NOMEM;
    count = 0;
    list_for_each (contact, &survey->contacts, struct contact, node)
        if (!survey->job_name || !strcmp(survey->job_name, contact->job_name))
            contacts[count++] = contact;
    qsort(contacts, count, sizeof(struct contact *), compare_contacts);

    bool failed = survey->incomplete;
    for (int done = 0; done < count;) {
        struct job_view job = take_job(contacts + done, count - done);
        failed |= json_array_append_new(jobs, status_describe(&job)) != 0;
        done += job.count;
    }
    free(contacts);
    return failed ? FAIL(VB_ERR_NOMEM, "memory ran out") : VB_OK;
}

static bool any_has_reported(const struct survey *survey)
{
    list_for_each (contact, &survey->contacts, struct contact, node)
        if (contact->report)
            return true;
    return false;
}

static vb_status survey_jobs(struct survey *survey, const char *wanted, json_t *jobs)
{
    /* A number is a process's id if that leads to a rank, and otherwise a job's name. */
    int64_t pid;
    if (wanted && span_to_integer(span_of(wanted), 1, INT32_MAX, &pid))
        TRY(survey_find(survey, (pid_t)pid));
    if (list_empty(&survey->contacts)) {
        survey->job_name = wanted;
        TRY(survey_find(survey, 0));
    }
    TRY(survey_ask(survey));
    /* A rank that is stopped cannot name the rest of its job. */
    if (!survey->job_name && wanted && !any_has_reported(survey)) {
        TRY(survey_find_rest_of_jobs(survey));
        TRY(survey_ask(survey));
    }
    return describe_jobs(survey, jobs);
}

static void print_jobs(const json_t *root, bool as_json)
{
    if (as_json) {
        json_dumpf(root, stdout, JSON_INDENT(2));
        putchar('\n');
        return;
    }
    const json_t *jobs = json_object_get(root, "jobs");
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        fputs(i ? "\n" : "", stdout);
        status_print(json_array_get(jobs, i));
    }
}

static vb_status show(const struct request *request)
{
    const char *wanted = request->wanted;
    struct survey survey = {.patience_ms = request->patience_ms};
    list_init(&survey.contacts);
    json_t *jobs = json_array(), *root = json_pack("{s:o}", "jobs", jobs);
    vb_status status =
        root ? survey_jobs(&survey, wanted, jobs) : FAIL(VB_ERR_NOMEM, "memory ran out");
    survey_clear(&survey);
    if (status == VB_OK)
        print_jobs(root, request->as_json);
    if (status == VB_OK && !json_array_size(jobs))
        status = FAIL(VB_ERR_INVALID, "no rank of this user's on this host %s%s",
                      wanted ? "belongs to a process or job " : "is running", wanted ? wanted : "");
    json_decref(root);
    return status;
}

static vb_status take_flag(void *options, const struct flag_row *row, const char *text)
{
    struct request *request = options;
    if (row->code == FLAG_TIMEOUT)
        return command_parse_seconds(text, &request->patience_ms);
    request->as_json = true;
    return VB_OK;
}

int status_main(int argc, char **argv)
{
    static const struct flag_row rows[] = {
        {FLAG_JSON, "json", NULL, "write one JSON object"},
        {FLAG_TIMEOUT, "timeout", "SECONDS", "how long a rank may take to answer (2)"},
    };
    static const struct flag_table table = {
        .rows = rows,
        .count = COUNT_OF(rows),
        .operand = "[PID | JOB]",
        .about =
            "Shows what each rank is doing, and for whom it waits, in this user's jobs that have\n"
            "a rank on this host. PID is a rank's or a launcher's, and JOB is a VERBENA_JOB_ID.",
        .apply = take_flag,
        .surplus_hint = "give one process or job",
    };
    struct request request = {.patience_ms = PATIENCE_MS};
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &request, &request.wanted, &exit_status))
        return exit_status;
    return command_conclude(show(&request));
}
