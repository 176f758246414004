/* verbena status */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "tools/command.h"
#include "tools/status/show.h"

#define PATIENCE_MS 2000

static const char usage[] =
    "usage: verbena status [OPTION...] [PID | JOB]\n\n"
    "Shows what each rank is doing, and for whom it waits, in this user's jobs that have a rank "
    "on\n"
    "this host. PID is a rank's or a launcher's, and JOB is a VERBENA_JOB_ID.\n\n"
    "  --json             write one JSON object\n"
    "  --timeout SECONDS  how long a rank may take to answer (default 2)\n";

/* Until a rank has a generation, only the name and the token tell its job. */
static bool share_job(const struct contact *one, const struct contact *other)
{
    if (one->size && other->size)
        return one->job == other->job;
    return !strcmp(one->job_name, other->job_name) &&
           !strcmp(one->access->token, other->access->token);
}

/* The order of a roll. */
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
static struct roll take_roll(struct contact **contacts, int count)
{
    struct roll roll = {contacts};
    for (int i = 0; i < count; i++) {
        struct contact *contact = contacts[i];
        if (!share_job(contacts[0], contact))
            continue;
        memmove(contacts + roll.count + 1, contacts + roll.count,
                (i - roll.count) * sizeof(struct contact *));
        contacts[roll.count++] = contact;
        roll.members += contact->size && contact->generation == contacts[0]->generation;
    }
    return roll;
}

static vb_status describe_jobs(const struct census *census, json_t *jobs)
{
    int count = 0;
    list_for_each (contact, &census->contacts, struct contact, node)
        count++;
    struct contact **contacts = heap_calloc(count + 1, sizeof(struct contact *));
    if (!contacts)
        return VB_ERR_NOMEM;
    count = 0;
    list_for_each (contact, &census->contacts, struct contact, node)
        if (!census->job_name || !strcmp(census->job_name, contact->job_name))
            contacts[count++] = contact;
    qsort(contacts, count, sizeof(struct contact *), compare_contacts);

    bool failed = census->incomplete;
    for (int done = 0; done < count;) {
        struct roll roll = take_roll(contacts + done, count - done);
        failed |= json_array_append_new(jobs, status_describe(&roll)) != 0;
        done += roll.count;
    }
    free(contacts);
    return failed ? FAIL(VB_ERR_NOMEM, "memory ran out") : VB_OK;
}

static vb_status survey(struct census *census, const char *wanted, json_t *jobs)
{
    /* A number is a process's id if that leads to a rank, and otherwise a job's name. */
    int64_t pid;
    if (wanted && span_to_integer(span_of(wanted), 1, INT32_MAX, &pid))
        TRY(census_find(census, (pid_t)pid));
    if (list_empty(&census->contacts)) {
        census->job_name = wanted;
        TRY(census_find(census, 0));
    }
    TRY(census_ask(census));
    return describe_jobs(census, jobs);
}

static int show(const char *wanted, bool as_json, int64_t patience_ms)
{
    struct census census = {.patience_ms = patience_ms};
    list_init(&census.contacts);
    json_t *jobs = json_array(), *root = json_pack("{s:o}", "jobs", jobs);
    vb_status status = root ? survey(&census, wanted, jobs) : FAIL(VB_ERR_NOMEM, "memory ran out");
    census_clear(&census);
    if (status == VB_OK && as_json) {
        json_dumpf(root, stdout, JSON_INDENT(2));
        putchar('\n');
    }
    for (size_t i = 0; status == VB_OK && !as_json && i < json_array_size(jobs); i++) {
        fputs(i ? "\n" : "", stdout);
        status_print(json_array_get(jobs, i));
    }
    if (status == VB_OK && !json_array_size(jobs))
        status = FAIL(VB_ERR_INVALID, "no rank of this user's on this host %s%s",
                      wanted ? "belongs to a process or job " : "is running", wanted ? wanted : "");
    if (status != VB_OK)
        command_complain("%s", vb_last_error());
    json_decref(root);
    return status == VB_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

int status_main(int argc, char **argv)
{
    static const struct option flags[] = {
        {"json", no_argument, NULL, 'j'},
        {"timeout", required_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool as_json = false;
    int64_t patience_ms = PATIENCE_MS;
    for (int code; (code = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        switch (code) {
        case 'j':
            as_json = true;
            break;
        case 't':
            if (command_parse_seconds("--timeout", optarg, &patience_ms) != VB_OK)
                return command_misuse("status", "%s", vb_last_error());
            break;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        default:
            return command_bad_option(code, argv);
        }
    }
    if (argc - optind > 1)
        return command_misuse("status", "give one process or job, not %d", argc - optind);
    return show(argv[optind], as_json, patience_ms);
}
