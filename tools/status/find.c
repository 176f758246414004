/* Every member holds its liveness page open, so /proc shows where the members are. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/heap.h"
#include "membership/liveness.h"
#include "tools/processes.h"
#include "tools/status/survey.h"

static bool shares_network(pid_t pid)
{
    struct stat own, other;
    return stat("/proc/self/ns/net", &own) || stat(process_path(pid, "ns/net").text, &other) ||
           own.st_ino == other.st_ino;
}

static void read_access(pid_t pid, struct access *access)
{
    const char *variable = getenv("VERBENA_TOKEN");
    struct span given = span_of(variable ? variable : "");
    if (given.length)
        text_append(access->token, sizeof access->token, "%.*s", given.length, given.start);
    else
        process_read_record(pid, "environ", '\0', "VERBENA_TOKEN=", access->token);

    char text[SETTING_TEXT_MAX];
    struct endpoint endpoints[ENDPOINTS_MAX];
    process_read_record(pid, "environ", '\0', "VERBENA_RDZV_ENDPOINT=", text);
    if (endpoints_parse(text, endpoints) == 1) {
        access->store = endpoints[0];
    } else {
        process_read_record(pid, "environ", '\0', "MASTER_ADDR=", text);
        endpoint_parse_host(span_of(text), &access->store);
    }
}

static void locate_listener(struct contact *contact, const struct liveness_page *page)
{
    int port = page->port;
    char host[sizeof page->address] = "";
    memcpy(host, page->address, port ? sizeof host - 1 : 0);
    if (!port || address_parse(host, port, &contact->address) != VB_OK)
        text_copy(contact->problem, sizeof contact->problem, "it has not reached the endpoint yet");
    else if (address_is_loopback(&contact->address) && !shares_network((pid_t)contact->pid))
        text_copy(contact->problem, sizeof contact->problem,
                  "it is in another network namespace; run this there");
}

static void add_member(struct survey *survey, pid_t pid, const struct liveness_page *page)
{
    struct access *access = heap_calloc(1, sizeof *access);
    struct contact *contact = access ? survey_add(survey, page->member, access) : NULL;
    if (!contact) {
        survey->incomplete = true;
        free(access);
        return;
    }
    read_access(pid, access);
    contact->local = true;
    contact->pid = pid;
    process_read_record(pid, "environ", '\0', "VERBENA_JOB_ID=", contact->job_name);
    gethostname(contact->host, sizeof contact->host - 1);
    contact->size = page->size;
    contact->job = page->job;
    contact->generation = page->generation;
    contact->rank = page->rank;
    locate_listener(contact, page);
}

static bool knows_job(const struct survey *survey, uint64_t job)
{
    list_for_each (contact, &survey->contacts, struct contact, node)
        if (contact->size && contact->job == job)
            return true;
    return false;
}

struct search {
    struct survey *survey;
    bool of_any_job;
};

static void try_descriptor(void *context, pid_t pid, const char *path)
{
    const struct search *search = context;
    struct survey *survey = search->survey;
    struct liveness_page *page;
    if (liveness_open(path, &page, NULL) != VB_OK)
        return;
    if (page->member && !survey_lookup(survey, page->member) && !liveness_is_gone(page) &&
        (search->of_any_job || knows_job(survey, page->job)))
        add_member(survey, pid, page);
    liveness_unmap(&page);
}

static vb_status search_host(struct survey *survey, pid_t pid, bool of_any_job)
{
    return processes_search(&(struct descriptor_search){
        .ancestor = pid, .found = try_descriptor, .context = &(struct search){survey, of_any_job}});
}

vb_status survey_find(struct survey *survey, pid_t pid)
{
    return search_host(survey, pid, true);
}

vb_status survey_find_rest_of_jobs(struct survey *survey)
{
    return search_host(survey, 0, false);
}
