#include "config/cluster.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "config/resolved.h"

/* An entry of a job's map of tasks. */
struct entry {
    const struct node *node;
    const char *job;
    int job_order, order; /* in the file */
    int32_t index;
};

static int by_job_name(const void *one, const void *other)
{
    const struct entry *a = one, *b = other;
    return strcmp(a->job, b->job) ?: a->job_order - b->job_order;
}

static int by_rank(const void *one, const void *other)
{
    const struct entry *a = one, *b = other;
    return a->job_order - b->job_order ?: a->index - b->index ?: a->order - b->order;
}

static vb_status read_address(const struct document *document, const struct entry *entry,
                              struct endpoint *address)
{
    const struct node *value = node_find(entry->node, "value");
    const char *text = value ? value->text : "";
    if (endpoints_parse_first(text, address) != 1)
        return FAIL(
            VB_ERR_INVALID,
            "%s gives task %d of %s the address \"%s\", but it must be host:port or [IPv6]:port",
            document_place(document, entry->node).text, entry->index,
            span_show(span_of(entry->job)).text, span_show(span_of(text)).text);
    return VB_OK;
}

/* Repeated fields run from last to first, so the orders count down. */
static vb_status list_entries(const struct document *document, const struct node *jobs,
                              struct entry *entries)
{
    int count = 0, job_order = 0;
    for (const struct node *job = jobs; job; job = job->earlier, job_order--) {
        const struct node *name = node_find(job, "name");
        for (const struct node *task = node_find(job, "tasks"); task; task = task->earlier) {
            if (!name || strlen(name->text) >= sizeof(struct short_text))
                return FAIL(VB_ERR_INVALID, "%s needs a name, of at most %zu bytes",
                            document_place(document, job).text, sizeof(struct short_text) - 1);
            const struct node *key = node_find(task, "key");
            if (key && key->integer < 0)
                return FAIL(VB_ERR_INVALID, "%s is %d, but tasks are numbered from 0",
                            document_place(document, key).text, (int)key->integer);
            entries[count] = (struct entry){task, name->text, job_order, -count,
                                            key ? (int32_t)key->integer : 0};
            count++;
        }
    }
    return VB_OK;
}

/* Leaves the entries in the order of the cluster's ranks. */
static vb_status rank_tasks(const struct document *document, struct entry *entries, int count,
                            struct cluster *cluster)
{
    qsort(entries, count, sizeof *entries, by_job_name);
    for (int i = 1; i < count; i++)
        if (entries[i].job_order != entries[i - 1].job_order &&
            !strcmp(entries[i].job, entries[i - 1].job))
            return FAIL(VB_ERR_INVALID, "%s is the second with the name \"%s\"; merge the two",
                        document_place(document, entries[i].node->parent).text,
                        span_show(span_of(entries[i].job)).text);
    qsort(entries, count, sizeof *entries, by_rank);
    for (int i = 0; i < count; i++) {
        /* As in any protobuf map, the last entry with a key is the one that counts. */
        if (i + 1 < count && entries[i + 1].job_order == entries[i].job_order &&
            entries[i + 1].index == entries[i].index)
            continue;
        struct endpoint address;
        TRY(read_address(document, &entries[i], &address));
        struct cluster_task *task = &cluster->tasks[cluster->size];
        text_copy(task->job.text, sizeof task->job.text, entries[i].job);
        task->index = entries[i].index;
        entries[cluster->size++] = entries[i];
    }
    return VB_OK;
}

static vb_status fill(const struct document *document, const struct node *jobs,
                      const struct node *leader, struct entry *entries, int count,
                      struct cluster *cluster)
{
    TRY(list_entries(document, jobs, entries));
    TRY(rank_tasks(document, entries, count, cluster));
    if (leader)
        TRY(cluster_find_task(cluster, document_place(document, leader).text, leader->text,
                              &cluster->leader));
    return read_address(document, &entries[cluster->leader], &cluster->store);
}

vb_status cluster_read(const struct document *document, const struct node *cluster_def,
                       const struct node *leader, struct cluster **cluster)
{
    const struct node *jobs = node_find(cluster_def, "job");
    int count = 0;
    for (const struct node *job = jobs; job; job = job->earlier)
        for (const struct node *task = node_find(job, "tasks"); task; task = task->earlier)
            count++;
    if (count > WORLD_SIZE_MAX)
        return FAIL(VB_ERR_INVALID, "%s has %d tasks, but a job may have at most %d ranks",
                    document_place(document, cluster_def).text, count, WORLD_SIZE_MAX);
    if (!count) {
        *cluster = NULL;
        return VB_OK;
    }
    struct entry *entries = heap_calloc(count, sizeof *entries);
    struct cluster *made = heap_calloc(1, sizeof *made + count * sizeof made->tasks[0]);
    vb_status status =
        entries && made ? fill(document, jobs, leader, entries, count, made) : VB_ERR_NOMEM;
    free(entries);
    if (status == VB_OK)
        *cluster = made;
    else
        free(made);
    return status;
}

/* A replica and a device say nothing about the rank. A job alone means its task 0. */
static bool parse_task_name(struct span name, struct span *job, int64_t *index)
{
    *job = (struct span){"", 0};
    *index = 0;
    for (struct span part; span_next_part(&name, '/', &part);) {
        struct span key, value;
        if (!span_split(part, ':', &key, &value))
            return false;
        if (span_equals(key, "job"))
            *job = value;
        else if (span_equals(key, "replica") || span_equals(key, "device"))
            continue;
        else if (!span_to_integer(value, 0, INT32_MAX, index) ||
                 (job->length && !span_equals(key, "task")))
            return false;
        else if (!span_equals(key, "task"))
            *job = key;
    }
    return job->length > 0;
}

vb_status cluster_find_task(const struct cluster *cluster, const char *subject, const char *name,
                            int *rank)
{
    struct span job;
    int64_t index;
    bool is_name = parse_task_name(span_of(name), &job, &index);
    int found = -1;
    for (int i = 0; is_name && i < cluster->size; i++) {
        const struct cluster_task *task = &cluster->tasks[i];
        /* Letter case counts only where it tells two jobs apart. */
        if (task->index == index && span_equals(job, task->job.text) &&
            (found < 0 || !strncmp(job.start, task->job.text, job.length)))
            found = i;
    }
    if (found < 0)
        return FAIL(VB_ERR_INVALID,
                    "%s is \"%s\", but must be a task of the cluster_def, such as /job:%s/task:%d",
                    subject, span_show(span_of(name)).text,
                    span_show(span_of(cluster->tasks[0].job.text)).text, cluster->tasks[0].index);
    *rank = found;
    return VB_OK;
}
