/* Every member holds its liveness page open, so /proc shows where the members are. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/heap.h"
#include "membership/liveness.h"
#include "tools/run/keeper.h"
#include "tools/status/survey.h"

static struct short_text proc_path(pid_t pid, const char *file)
{
    struct short_text path = {""};
    text_append(path.text, sizeof path.text, "/proc/%d/%s", pid, file);
    return path;
}

/* What follows the prefix in the first record that has it, or else "". */
static void read_record(pid_t pid, const char *file, char separator, const char *prefix,
                        char value[SETTING_TEXT_MAX])
{
    value[0] = '\0';
    FILE *stream = fopen(proc_path(pid, file).text, "re");
    if (!stream)
        return;
    char *record = NULL;
    for (size_t capacity = 0; !value[0] && getdelim(&record, &capacity, separator, stream) > 0;) {
        if (strncmp(record, prefix, strlen(prefix)) != 0)
            continue;
        struct span rest = span_of(record + strlen(prefix));
        text_append(value, SETTING_TEXT_MAX, "%.*s", rest.length, rest.start);
    }
    free(record);
    fclose(stream);
}

static bool descends_from(pid_t pid, pid_t ancestor)
{
    while (pid > 0 && pid != ancestor) {
        char parent[SETTING_TEXT_MAX];
        read_record(pid, "status", '\n', "PPid:", parent);
        pid = (pid_t)strtol(parent, NULL, 10);
    }
    return pid == ancestor;
}

static bool is_keeper(pid_t pid)
{
    char name[SETTING_TEXT_MAX];
    read_record(pid, "status", '\n', "Name:", name);
    return !strcmp(name, KEEPER_NAME);
}

static bool shares_network(pid_t pid)
{
    struct stat own, other;
    return stat("/proc/self/ns/net", &own) || stat(proc_path(pid, "ns/net").text, &other) ||
           own.st_ino == other.st_ino;
}

static void read_access(pid_t pid, struct access *access)
{
    const char *variable = getenv("VERBENA_TOKEN");
    struct span given = span_of(variable ? variable : "");
    if (given.length)
        text_append(access->token, sizeof access->token, "%.*s", given.length, given.start);
    else
        read_record(pid, "environ", '\0', "VERBENA_TOKEN=", access->token);

    char text[SETTING_TEXT_MAX];
    struct endpoint endpoints[ENDPOINTS_MAX];
    read_record(pid, "environ", '\0', "VERBENA_RDZV_ENDPOINT=", text);
    if (endpoints_parse(text, endpoints) == 1) {
        access->store = endpoints[0];
    } else {
        read_record(pid, "environ", '\0', "MASTER_ADDR=", text);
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
    read_record(pid, "environ", '\0', "VERBENA_JOB_ID=", contact->job_name);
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

static void search_process(struct survey *survey, pid_t pid, bool of_any_job)
{
    DIR *descriptors = opendir(proc_path(pid, "fd").text);
    if (!descriptors)
        return;
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        struct liveness_page *page;
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (liveness_open(liveness_path(pid, fd).text, &page, NULL) != VB_OK)
            continue;
        if (page->member && !survey_lookup(survey, page->member) && !liveness_is_gone(page) &&
            (of_any_job || knows_job(survey, page->job)))
            add_member(survey, pid, page);
        liveness_unmap(&page);
    }
    closedir(descriptors);
}

static vb_status search_host(struct survey *survey, pid_t pid, bool of_any_job)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return FAIL(VB_ERR_SYSTEM, "cannot list /proc: %m");
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t candidate = (pid_t)strtol(entry->d_name, NULL, 10);
        struct stat folder;
        if (candidate > 0 && stat(proc_path(candidate, "").text, &folder) == 0 &&
            folder.st_uid == geteuid() && (!pid || descends_from(candidate, pid)) &&
            !is_keeper(candidate))
            search_process(survey, candidate, of_any_job);
    }
    closedir(processes);
    return VB_OK;
}

vb_status survey_find(struct survey *survey, pid_t pid)
{
    return search_host(survey, pid, true);
}

vb_status survey_find_rest_of_jobs(struct survey *survey)
{
    return search_host(survey, 0, false);
}
