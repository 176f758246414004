/* Training that carries on while ranks die and join.
 *
 *     verbena run -n 4 --max-restarts 3 build/examples/elastic 100000
 *
 * Kill a rank, and watch it be replaced. Each step's batch is the same however many ranks share it,
 * so up to rounding the job ends with the loss of an undisturbed run. Two rules make that so:
 *
 *   - A failed operation's output is undefined, so the state changes only after all of a step's
 *     operations have succeeded.
 *   - After a failure ranks may stand a step apart, and newcomers have nothing. So in each new
 *     generation, the rank that is furthest ahead broadcasts its state.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbena.h>

enum { BUCKETS = 4, BUCKET = 32, WEIGHTS = BUCKETS * BUCKET, BATCH = 48, DEFAULT_STEPS = 200 };
static const double learning_rate = 0.05, momentum = 0.9;

struct state {
    int64_t step;
    double weights[WEIGHTS], velocity[WEIGHTS];
};

static void check(vb_status status)
{
    if (status != VB_OK) {
        fprintf(stderr, "%s\n", vb_last_error());
        exit(EXIT_FAILURE);
    }
}

/* In [-1, 1). It depends on the indices alone, so any rank can make any sample. */
static double feature(int64_t sample, int index)
{
    uint64_t bits = (uint64_t)(sample * WEIGHTS + index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93U;
    return ldexp((double)(bits >> 11), -52) - 1;
}

/* Logistic regression: the predicted probability, less the true one. */
static double miss(const struct state *state, int64_t sample)
{
    double predicted = 0, truth = 0;
    for (int i = 0; i < WEIGHTS; i++) {
        predicted += feature(sample, i) * state->weights[i];
        truth += feature(sample, i) * (i % 5 - 2) / 4;
    }
    return (tanh(predicted / 2) - tanh(truth / 2)) / 2;
}

static vb_status train_step(vb_comm *comm, struct state *state)
{
    int64_t first = state->step * BATCH;
    double misses[BATCH], gradient[WEIGHTS] = {0};
    for (int sample = vb_rank(comm); sample < BATCH; sample += vb_size(comm))
        misses[sample] = miss(state, first + sample);

    /* A bucket travels while the next is computed. */
    vb_work *work[BUCKETS];
    vb_status status = VB_OK;
    int started = 0;
    while (started < BUCKETS && status == VB_OK) {
        double *bucket = &gradient[started * BUCKET];
        for (int sample = vb_rank(comm); sample < BATCH; sample += vb_size(comm))
            for (int i = 0; i < BUCKET; i++)
                bucket[i] += misses[sample] * feature(first + sample, started * BUCKET + i) / BATCH;
        status = vb_allreduce(comm, bucket, bucket, BUCKET, VB_F64, VB_SUM, NULL, &work[started]);
        started += status == VB_OK;
    }
    for (int i = 0; i < started; i++) {
        vb_status result = vb_wait(work[i]);
        status = status == VB_OK ? result : status;
    }
    if (status != VB_OK)
        return status;

    for (int i = 0; i < WEIGHTS; i++) {
        state->velocity[i] = momentum * state->velocity[i] + gradient[i];
        state->weights[i] -= learning_rate * state->velocity[i];
    }
    state->step++;
    return VB_OK;
}

static vb_status share_state(vb_comm *comm, struct state *state)
{
    /* The greatest bid has the highest step, and names a rank that has reached it. */
    int64_t bid = state->step * vb_size(comm) + vb_rank(comm);
    struct state copy = *state;
    vb_status status = vb_allreduce(comm, &bid, &bid, 1, VB_I64, VB_MAX, NULL, NULL);
    if (status == VB_OK)
        status =
            vb_broadcast(comm, &copy, sizeof copy, VB_U8, (int)(bid % vb_size(comm)), NULL, NULL);
    if (status != VB_OK)
        return status;
    *state = copy;
    if (vb_rank(comm) == 0)
        printf("step %" PRId64 ": %d ranks, in generation %" PRId64 "\n", state->step,
               vb_size(comm), vb_generation(comm));
    return VB_OK;
}

/* Returns at the last step, at a failure, or when ranks have come or gone. */
static vb_status train_generation(vb_comm *comm, struct state *state, int64_t steps)
{
    int64_t generation = vb_generation(comm);
    vb_status status = share_state(comm, state);
    while (status == VB_OK && state->step < steps && vb_generation(comm) == generation) {
        status = train_step(comm, state);
        if (status == VB_OK && state->step < steps)
            status = vb_admit(comm, NULL);
    }
    return status;
}

static void report(const vb_comm *comm, const struct state *state)
{
    double loss = 0, checksum = 0;
    for (int sample = 1; sample <= BATCH; sample++)
        loss += pow(miss(state, -sample), 2) / BATCH; /* on samples that no step had */
    for (int i = 0; i < WEIGHTS; i++)
        checksum += state->weights[i] * (i + 1);
    printf("rank %d of %d: loss %.9e, weights %a\n", vb_rank(comm), vb_size(comm), loss, checksum);
}

int main(int argc, char **argv)
{
    static struct state state;
    char *rest = "";
    int64_t steps = argc > 1 ? strtoll(argv[1], &rest, 10) : DEFAULT_STEPS;
    if (steps < 1 || *rest) {
        fprintf(stderr, "usage: elastic [STEPS]\n");
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);

    vb_comm *comm;
    check(vb_init(NULL, &comm));
    while (state.step < steps) {
        if (train_generation(comm, &state, steps) != VB_OK) {
            fprintf(stderr, "%s\n", vb_last_error());
            check(vb_reform(comm)); /* if even that fails, the launcher replaces this process */
        }
    }
    report(comm, &state);
    check(vb_finalize(comm));
    return EXIT_SUCCESS;
}
