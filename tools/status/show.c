#include "tools/status/show.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/printable.h"
#include "stats/rails.h"

static json_t *text_or_null(const char *text)
{
    char safe[ERROR_TEXT_MAX];
    printable_copy(safe, sizeof safe, text);
    return safe[0] ? json_string(safe) : json_null();
}

static json_t *number_if(bool known, int64_t number)
{
    return known ? json_integer(number) : json_null();
}

static const char *name_state(const struct job_view *job, int index)
{
    static const char *const names[] = {
        [VERBENA__REPORT__STATE__WAITING] = "joining",
        [VERBENA__REPORT__STATE__RUNNING] = "running",
        [VERBENA__REPORT__STATE__FINALIZING] = "finalizing",
        [VERBENA__REPORT__STATE__FAILED] = "failed",
        [VERBENA__REPORT__STATE__REFORMING] = "re-forming",
    };
    const struct contact *contact = job->contacts[index];
    if (index >= job->members)
        return contact->size ? "dropped" : "joining";
    if (!contact->report)
        return "silent";
    return (unsigned)contact->report->state < COUNT_OF(names) ? names[contact->report->state]
                                                              : "unknown";
}

static json_t *list_awaited(const struct job_view *job, int index)
{
    bool *awaited = heap_calloc(job->members + 1, sizeof *awaited);
    if (!awaited)
        return NULL;
    job_find_awaited(job, index, awaited);
    json_t *ranks = json_array();
    for (int i = 0; i < job->members; i++)
        if (awaited[i])
            json_array_append_new(ranks, json_integer(job->contacts[i]->rank));
    free(awaited);
    return ranks;
}

static json_t *list_rails(const Verbena__Report *report)
{
    json_t *rails = json_array();
    for (size_t i = 0; report && i < report->n_rails; i++) {
        const Verbena__Rail *rail = report->rails[i];
        // clang-format off
        json_array_append_new(rails, json_pack("{s:o, s:s, s:I, s:I}",
            "name", text_or_null(rail->name),
            "state", rail_state_name(rail->state),
            "sent_bytes", (json_int_t)rail->sent_bytes,
            "failures", (json_int_t)rail->failures));
        // clang-format on
    }
    return rails;
}

static json_t *describe_rank(const struct job_view *job, int index)
{
    const struct contact *contact = job->contacts[index];
    const Verbena__Report *report = contact->report;
    const Verbena__Activity *operation = contact_operation(contact);
    uint64_t generation =
        report && report->generation ? report->generation->number : contact->generation;
    // clang-format off
    return json_pack("{s:o, s:o, s:I, s:o, s:s, s:b, s:o, s:o, s:o, s:o, s:o}",
        "rank", number_if(index < job->members, contact->rank),
        "host", text_or_null(contact->host),
        "pid", (json_int_t)contact->pid,
        "generation", number_if(contact->size, (int64_t)generation),
        "state", name_state(job, index),
        "busy", report && report->busy,
        "operation", text_or_null(operation ? operation->call : ""),
        "waited_ms", number_if(operation, operation ? operation->waited_ms : 0),
        "waits_for", list_awaited(job, index),
        "rails", list_rails(report),
        "problem", text_or_null(report ? report->cause : contact->problem));
    // clang-format on
}

json_t *status_describe(const struct job_view *job)
{
    json_t *ranks = json_array();
    int64_t restarts = -1, joining = 0, joiners = 0;
    for (int i = 0; i < job->count; i++) {
        if (json_array_append_new(ranks, describe_rank(job, i))) {
            json_decref(ranks);
            return NULL;
        }
        const Verbena__Report *report = job->contacts[i]->report;
        joining += !job->contacts[i]->size;
        if (report)
            joiners = MAX(joiners, report->joiners);
        if (report && report->generation)
            restarts = MAX(restarts, report->generation->restarts);
    }
    const struct contact *first = job->contacts[0];
    // clang-format off
    return json_pack("{s:o, s:o, s:i, s:o, s:I, s:o}",
        "name", text_or_null(first->job_name),
        "generation", number_if(first->size, (int64_t)first->generation),
        "size", first->size,
        "restarts", number_if(restarts >= 0, restarts),
        "joining", (json_int_t)MAX(joining, joiners),
        "ranks", ranks);
    // clang-format on
}

static struct short_text number_at(const json_t *object, const char *key)
{
    struct short_text number = {"-"};
    const json_t *value = json_object_get(object, key);
    if (json_is_integer(value))
        snprintf(number.text, sizeof number.text, "%lld", json_integer_value(value));
    return number;
}

static const char *text_at(const json_t *object, const char *key, const char *otherwise)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : otherwise;
}

/* As "0-2,5". */
static void print_ranges(const json_t *ranks)
{
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        json_int_t first = json_integer_value(json_array_get(ranks, i)), last = first;
        printf("%s%lld", i ? "," : "", first);
        for (; json_integer_value(json_array_get(ranks, i + 1)) == last + 1; i++)
            last++;
        if (last > first)
            printf("-%lld", last);
    }
}

static void print_doing(const json_t *rank)
{
    const char *operation = text_at(rank, "operation", NULL);
    const char *problem = text_at(rank, "problem", NULL);
    const json_t *awaited = json_object_get(rank, "waits_for");
    const char *separator = "";
    if (json_is_true(json_object_get(rank, "busy"))) {
        printf("unknown: it is alive, but busy with slow work such as a large copy");
        separator = "; ";
    } else if (operation) {
        printf("%s, for %.1f s", operation,
               json_number_value(json_object_get(rank, "waited_ms")) / 1000);
        separator = "; ";
    }
    if (json_array_size(awaited)) {
        printf("%swaits for rank%s ", separator, json_array_size(awaited) > 1 ? "s" : "");
        print_ranges(awaited);
        separator = "; ";
    }
    if (problem)
        printf("%s%s", separator, problem);
    puts(problem || *separator ? "" : "-");
}

static void print_rails(const json_t *ranks)
{
    static const char columns[] = "%5s  %-16s  %-8s  %10s  %8s\n";
    bool has_heading = false;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i), *rails = json_object_get(rank, "rails");
        for (size_t j = 0; j < json_array_size(rails); j++) {
            const json_t *rail = json_array_get(rails, j);
            if (!has_heading)
                printf(columns, "\n rank", "rail", "state", "sent", "failures");
            has_heading = true;
            printf(columns, number_at(rank, "rank").text, text_at(rail, "name", "-"),
                   text_at(rail, "state", "-"),
                   text_bytes(json_integer_value(json_object_get(rail, "sent_bytes"))).text,
                   number_at(rail, "failures").text);
        }
    }
}

void status_print(const json_t *job)
{
    printf("job %s: ", text_at(job, "name", "without a name"));
    if (json_is_null(json_object_get(job, "generation")))
        printf("not formed yet");
    else
        printf("generation %s, size %s, restarts %s", number_at(job, "generation").text,
               number_at(job, "size").text, number_at(job, "restarts").text);
    printf(", %s waiting to join\n", number_at(job, "joining").text);

    const json_t *ranks = json_object_get(job, "ranks");
    int width = (int)strlen("host");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        width = MAX(width, (int)strlen(text_at(json_array_get(ranks, i), "host", "-")));
    static const char columns[] = "%5s  %-*s  %7s  %10s  %-10s  ";
    printf(columns, "rank", width, "host", "pid", "generation", "state");
    puts("operation");
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        printf(columns, number_at(rank, "rank").text, width, text_at(rank, "host", "-"),
               number_at(rank, "pid").text, number_at(rank, "generation").text,
               text_at(rank, "state", "-"));
        print_doing(rank);
    }
    print_rails(ranks);
}
