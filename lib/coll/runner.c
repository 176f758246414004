#include "coll/runner.h"

#include <stdlib.h>
#include <string.h>

#include "base/heap.h"
#include "session/communicator.h"

/* How far receives are posted ahead. Those that are reduced land in scratch, which this bounds. */
#define TASKS_AHEAD 24
#define BYTES_AHEAD (2 * MIB)
#define TASKS_RESERVED_MAX 1024
/* Around a task this long the engine gets a turn, so that peers get what is ready for them. */
#define LONG_TASK_BYTES (16 * KIB)

_Static_assert(STEP_BUFFERED_BYTES <= TRANSPORT_EAGER_BYTES, "the transports keep the steps' rule");

static vb_comm *group_of(struct run *run)
{
    return container_of(run, vb_comm, run);
}

static struct task *task_at(struct list *node)
{
    return container_of(node, struct task, node);
}

/* ---- From steps to tasks ---- */

static inline void locate(struct run *run, struct task *task, const struct slice *slice,
                          struct extent *extent)
{
    size_t bytes = run_slice_bytes(run, slice, task->count);
    if (slice->place == PLACE_SCRATCH) {
        uintptr_t at = (uintptr_t)run->scratch + slice->offset;
        *extent = (struct extent){(char *)at, at, bytes};
    } else {
        *extent = view_locate(slice->place == PLACE_INPUT ? &run->in : &run->out, slice, bytes);
        task->packs |= extent_needs_packing(extent);
    }
}

/* All but its messages. */
static inline void fill_task(struct run *run, const struct step *step, struct task *task)
{
    task->kind = step->kind;
    task->count = step->count;
    task->round = run->next_round;
    task->inputs = step->inputs;
    task->message_mask = task->partial_mask = 0;
    task->packs = false;
    task->copy = NULL;
    for (int i = 0; i < step->inputs; i++) {
        task->partial_mask |= (unsigned)run_is_partial(run, &step->from[i]) << i;
        if (step->from[i].place == PLACE_PEER) {
            task->message_mask |= 1U << i;
            task->from[i] = (struct extent){0};
        } else {
            locate(run, task, &step->from[i], &task->from[i]);
        }
    }
    if (step->kind == STEP_SEND) {
        task->to = (struct extent){0};
        task->premultiplies = step->from[0].form == FORM_RAW && run->premultiplies;
        return;
    }
    locate(run, task, &step->to, &task->to);
    task->finishes = step->to.form == FORM_FINAL;
    task->streams = run->streams && step->last_use;
    if (step->kind == STEP_COPY &&
        (step->to.place == PLACE_SCRATCH || step->from[0].place == PLACE_SCRATCH))
        group_of(run)->session->counters.staged_bytes += task->to.bytes;
}

void run_queue_step(struct run *run, const struct step *step, struct task *task, bool started)
{
    list_remove(&task->node);
    fill_task(run, step, task);
    if (started && step->kind == STEP_SEND) {
        list_append(&run->sends, &task->node);
        return;
    }
    list_append(&run->tasks, &task->node);
    run->task_count++;
    if (started) {
        for_each_bit (i, task->message_mask)
            run->posted_bytes += task->messages[i].request.bytes;
        return;
    }
    if (run->unposted == &run->tasks)
        run->unposted = &task->node;
    if (step->kind == STEP_SEND)
        message_prepare(&task->messages[0], group_of(run), step, &step->to);
    for_each_bit (i, task->message_mask)
        message_prepare(&task->messages[i], group_of(run), step, &step->from[i]);
}

static bool add_spare(struct run *run)
{
    struct task *fresh = heap_calloc(1, sizeof *fresh);
    if (!fresh) {
        session_fail(group_of(run)->session, VB_ERR_NOMEM);
        return false;
    }
    list_append(&run->spares, &fresh->node);
    run->tasks_made++;
    return true;
}

static void take_step(struct step_sink *sink, const struct step *step)
{
    struct run *run = container_of(sink, struct run, sink);
    if (likely(!list_empty(&run->spares)) || add_spare(run))
        run_queue_step(run, step, task_at(run->spares.next), false);
}

static inline bool yield_round(struct run *run)
{
    if (run->next_round == run->plan.rounds)
        return false;
    size_t queued = run->task_count;
    run->plan.yield_round(&run->plan, run->next_round, &run->sink);
    run->next_round++;

    /* How many tasks are in use at once depends on the peers' pace. Make as many as can be, so that
     * a repeat of this operation allocates none. */
    size_t rounds_at_once = MIN(run->plan.rounds, STEP_SEND_WINDOW + 1);
    size_t most = TASKS_AHEAD + (run->task_count - queued) * rounds_at_once;
    while (unlikely(run->tasks_made < MIN(most, TASKS_RESERVED_MAX)) && add_spare(run))
        continue;
    return true;
}

/* ---- Step statistics ---- */

static inline void note_posted(const struct run *run, struct message *message)
{
    if (unlikely(run->timing) && run->timing->transfers)
        message->posted = ticks_now();
}

static void record_message(struct run *run, const struct message *message, bool sends)
{
    recording_add_transfer(group_of(run), run->timing, message->peer, message->request.bytes, sends,
                           message->posted);
}

__attribute__((noinline)) static void combine_timed(struct run *run, struct task *task)
{
    if (task->message_mask)
        timing_resume(run->timing, true);
    task_combine(run, task);
    for_each_bit (i, task->message_mask)
        record_message(run, &task->messages[i], false);
    run->timing->busy_until = ticks_now();
}

/* ---- Sends in flight ---- */

static inline bool retire_if_done(struct run *run, struct task *send)
{
    const struct request *request = &send->messages[0].request;
    if (!request->done)
        return false;
    if (unlikely(request->mismatched)) {
        diagnosis_mismatch(group_of(run), send->messages[0].peer);
        return false;
    }
    if (unlikely(run->timing)) {
        timing_resume(run->timing, false);
        record_message(run, &send->messages[0], true);
    }
    if (unlikely(send->copy))
        pool_scratch_free(group_of(run)->session->pool, send->copy);
    list_remove(&send->node);
    list_prepend(&run->spares, &send->node);
    return true;
}

static inline bool held_by_send(struct run *run, const struct extent *extent)
{
    list_for_each (send, &run->sends, struct task, node)
        if (!retire_if_done(run, send) && extents_overlap(&send->from[0], extent))
            return true;
    return false;
}

/* ---- Posting receives ---- */

/* Whether a message may land in the task's destination from now on. */
static bool destination_is_free(struct run *run, const struct task *task)
{
    for (struct list *node = run->tasks.next; node != &task->node; node = node->next) {
        const struct task *earlier = task_at(node);
        if (extents_overlap(&earlier->to, &task->to))
            return false;
        for (int i = 0; i < earlier->inputs; i++)
            if (extents_overlap(&earlier->from[i], &task->to))
                return false;
    }
    return !held_by_send(run, &task->to);
}

static inline bool find_channel(struct run *run, struct task *task, int index)
{
    if (unlikely(!task->messages[index].channel))
        task->messages[index].channel =
            group_channel(group_of(run), task->messages[index].peer, LANE_COLLECTIVES);
    return task->messages[index].channel != NULL;
}

static inline bool post_next(struct run *run)
{
    struct task *task = task_at(run->unposted);
    for_each_bit (i, task->message_mask)
        if (!find_channel(run, task, i))
            return false;
    if (task->kind == STEP_RECV && task->messages[0].channel->writes_buffer &&
        task->to.bytes > STEP_BUFFERED_BYTES && !task->packs) {
        if (!destination_is_free(run, task))
            return false;
        task->messages[0].request.buffer = task->to.at;
    }
    for_each_bit (i, task->message_mask) {
        run->posted_bytes += task->messages[i].request.bytes;
        note_posted(run, &task->messages[i]);
        task->messages[i].channel->ops->receive(task->messages[i].channel,
                                                &task->messages[i].request);
    }
    run->unposted = task->node.next;
    return true;
}

static bool look_ahead(struct run *run)
{
    bool moved = false;
    while (run->posted_bytes < BYTES_AHEAD && session_sound(group_of(run)->session) &&
           (run->unposted != &run->tasks ? post_next(run)
                                         : run->task_count < TASKS_AHEAD && yield_round(run)))
        moved = true;
    return moved;
}

/* ---- Running ---- */

static inline bool can_send(struct run *run, struct task *task)
{
    while (!list_empty(&run->sends) &&
           task->round - task_at(run->sends.next)->round >= STEP_SEND_WINDOW)
        if (!retire_if_done(run, task_at(run->sends.next)))
            return false;
    return find_channel(run, task, 0);
}

static inline bool can_combine(struct run *run, struct task *task)
{
    bool arrived = true;
    for_each_bit (i, task->message_mask) {
        const struct request *request = &task->messages[i].request;
        arrived &= request->done;
        if (request->done && unlikely(request->mismatched)) {
            diagnosis_mismatch(group_of(run), task->messages[i].peer);
            return false;
        }
    }
    return arrived && !held_by_send(run, &task->to);
}

static inline void start_send(struct run *run, struct task *task)
{
    struct request *request = &task->messages[0].request;
    request->buffer = task->from[0].at;
    list_append(&run->sends, &task->node);
    if (unlikely(task->premultiplies || task->packs) && !task_prepare_send(run, task))
        return;
    note_posted(run, &task->messages[0]);
    task->messages[0].channel->ops->send(task->messages[0].channel, request);
    if (unlikely(run->timing))
        run->timing->busy_until = ticks_now();
    retire_if_done(run, task);
}

static inline void combine(struct run *run, struct task *task)
{
    if (unlikely(run->timing))
        combine_timed(run, task);
    else
        task_combine(run, task);
    for_each_bit (i, task->message_mask) {
        run->posted_bytes -= task->messages[i].request.bytes;
        task->messages[i].channel->ops->release(task->messages[i].channel,
                                                &task->messages[i].request);
    }
    list_prepend(&run->spares, &task->node);
}

/* Runs tasks until one must wait, or the engine is due a turn. */
static inline bool run_tasks(struct run *run)
{
    bool moved = false;
    while (session_sound(group_of(run)->session)) {
        if (list_empty(&run->tasks)) {
            if (!yield_round(run))
                break;
            continue;
        }
        struct task *task = task_at(run->tasks.next);
        if (run->unposted == &task->node) {
            if (!post_next(run))
                break;
            moved = true;
        }
        bool is_send = task->kind == STEP_SEND, is_long = task->to.bytes >= LONG_TASK_BYTES;
        if (is_send ? !can_send(run, task) : !can_combine(run, task))
            break;
        if (is_long && moved)
            break;
        list_remove(&task->node);
        run->task_count--;
        if (is_send)
            start_send(run, task);
        else
            combine(run, task);
        moved = true;
    }
    return moved;
}

bool run_advance(struct run *run)
{
    if (unlikely(group_of(run)->diagnosis.mismatched))
        return false;
    bool moved = run_tasks(run);
    list_for_each (send, &run->sends, struct task, node)
        moved |= retire_if_done(run, send);
    if (!list_empty(&run->tasks) || run->next_round < run->plan.rounds)
        return look_ahead(run) | moved;
    if (!list_empty(&run->sends) || !session_sound(group_of(run)->session))
        return moved;
    run_finish(run);
    return true;
}

void run_finish(struct run *run)
{
    if (run->scratch && run->scratch != run->small_scratch)
        pool_scratch_free(group_of(run)->session->pool, run->scratch);
    run->operation = NULL;
}

int run_awaited_peer(const struct run *run)
{
    if (!list_empty(&run->tasks)) {
        const struct task *task = task_at(run->tasks.next);
        for_each_bit (i, task->message_mask)
            if (!task->messages[i].request.done)
                return task->messages[i].peer;
    }
    return list_empty(&run->sends) ? -1 : task_at(run->sends.next)->messages[0].peer;
}

/* ---- Starting ---- */

/* Algorithms know only in place or not, so a list that is both becomes all in place. */
static bool unify_list(const struct operation *operation)
{
    const struct buffer *in = &operation->in, *out = &operation->out;
    bool some_in_place = false;
    for (size_t block = 0; block < in->blocks; block++)
        some_in_place |= in->counts[block] && in->list[block] == out->list[block];
    for (size_t block = 0; some_in_place && block < in->blocks; block++)
        if (in->counts[block] && in->list[block] != out->list[block])
            memcpy(out->list[block], in->list[block], in->counts[block] * operation->element_size);
    return some_in_place;
}

static bool output_is_private(vb_comm *comm, const struct operation *operation)
{
    const struct buffer *out = &operation->out;
    struct pool_span span;
    return comm->layout.hosts < comm->size && out->blocks &&
           !pool_find_region(comm->session->pool, out->list ? out->list[0] : out->base, 1, &span);
}

static vb_status find_scratch(struct run *run, vb_pool *pool)
{
    if (run->plan.scratch_bytes > RUN_SMALL_SCRATCH)
        return pool_scratch_alloc(pool, run->plan.scratch_bytes, (void **)&run->scratch);
    if (!run->small_scratch)
        TRY(pool_scratch_alloc(pool, RUN_SMALL_SCRATCH, (void **)&run->small_scratch));
    run->scratch = run->small_scratch;
    return VB_OK;
}

void run_start(struct run *run, const struct operation *operation)
{
    vb_comm *comm = group_of(run);
    struct plan *plan = &run->plan;
    size_t block_bytes = operation->call.count * operation->element_size;
    bool joined =
        operation->call.kind == COLLECTIVE_ALLREDUCE && operation->in.list && operation->out.list;

    run->operation = operation;
    run->premultiplies = operation->call.op == VB_PREMUL_SUM;
    run->next_round = 0;
    run->scratch = NULL;
    run->streams = plan->private_output = false;
    plan->in_place = unlikely(joined) ? unify_list(operation) : operation->in_place;
    view_open(&run->in, operation, joined && plan->in_place ? &operation->out : &operation->in);
    view_open(&run->out, operation, &operation->out);
    if (block_bytes > STEP_BUFFERED_BYTES) {
        size_t blocks = joined ? 2 : operation->in.blocks + operation->out.blocks;
        /* An output that is read first is in the cache anyway. */
        bool overwrites_input = plan->in_place && (call_reduces(&operation->call) ||
                                                   operation->call.kind == COLLECTIVE_ALLTOALL);
        plan->private_output = output_is_private(comm, operation);
        run->streams = !overwrites_input &&
                       block_bytes * blocks > comm->session->cache_bytes / comm->local_size;
    }

    sched_prepare(operation->call.algo, plan);
    vb_status status = plan->scratch_bytes ? find_scratch(run, comm->session->pool) : VB_OK;
    if (status != VB_OK)
        session_fail(comm->session, status);
}

void run_init(struct run *run)
{
    run->sink.take = take_step;
    list_init(&run->tasks);
    list_init(&run->sends);
    list_init(&run->spares);
    run->unposted = &run->tasks;
}

vb_status run_create(vb_comm *comm)
{
    comm->run.in.starts = heap_calloc(comm->size, sizeof(size_t));
    comm->run.out.starts = heap_calloc(comm->size, sizeof(size_t));
    return comm->run.in.starts && comm->run.out.starts ? VB_OK : VB_ERR_NOMEM;
}

static void free_tasks(struct list *tasks)
{
    list_for_each (task, tasks, struct task, node)
        free(task);
}

void run_free(struct run *run)
{
    free_tasks(&run->tasks);
    free_tasks(&run->sends);
    free_tasks(&run->spares);
    pool_scratch_free(group_of(run)->session->pool, run->small_scratch);
    free(run->in.starts);
    free(run->out.starts);
}
