/* The model of the tutorial's three trainers: logistic regression on made-up samples, by SGD with
 * momentum. Nothing here communicates.
 *
 * A step's batch is the same however many ranks share it. So up to rounding, every trainer ends
 * with the same loss on any number of ranks. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbena.h>

enum { BUCKETS = 4, BUCKET = 32, WEIGHTS = BUCKETS * BUCKET, BATCH = 48, DEFAULT_STEPS = 200 };
static const double learning_rate = 0.05, momentum = 0.9;

/* All that a rank needs to take up the training. It is the same on every rank. */
struct state {
    int64_t step;
    double weights[WEIGHTS], velocity[WEIGHTS];
};

/* One rank's part of a batch: every `ranks`th sample, from `rank` on. */
struct shard {
    int rank, ranks;
    int64_t first_sample;
    double errors[BATCH];
};

static inline void check(vb_status status)
{
    if (status != VB_OK) {
        fprintf(stderr, "%s\n", vb_last_error());
        exit(EXIT_FAILURE);
    }
}

static inline int64_t parse_steps(int argc, char **argv)
{
    char *rest = "";
    int64_t steps = argc > 1 ? strtoll(argv[1], &rest, 10) : DEFAULT_STEPS;
    if (steps < 1 || *rest) {
        fprintf(stderr, "usage: %s [STEPS]\n", argv[0]);
        exit(2);
    }
    return steps;
}

/* In [-1, 1). It depends on the indices alone, so any rank can make any sample. */
static inline double feature(int64_t sample, int index)
{
    uint64_t bits = (uint64_t)(sample * WEIGHTS + index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93U;
    return ldexp((double)(bits >> 11), -52) - 1;
}

/* The predicted probability, less the true one. */
static inline double prediction_error(const struct state *state, int64_t sample)
{
    double predicted = 0, truth = 0;
    for (int i = 0; i < WEIGHTS; i++) {
        predicted += feature(sample, i) * state->weights[i];
        truth += feature(sample, i) * (i % 5 - 2) / 4;
    }
    return (tanh(predicted / 2) - tanh(truth / 2)) / 2;
}

static inline struct shard forward(const struct state *state, int rank, int ranks)
{
    struct shard shard = {.rank = rank, .ranks = ranks, .first_sample = state->step * BATCH};
    for (int sample = rank; sample < BATCH; sample += ranks)
        shard.errors[sample] = prediction_error(state, shard.first_sample + sample);
    return shard;
}

/* Computes the shard's part of one bucket of the gradient, and returns that bucket. */
static inline double *backward(const struct shard *shard, int number, double *gradient)
{
    double *bucket = &gradient[number * BUCKET];
    for (int i = 0; i < BUCKET; i++)
        bucket[i] = 0;
    for (int sample = shard->rank; sample < BATCH; sample += shard->ranks)
        for (int i = 0; i < BUCKET; i++)
            bucket[i] += shard->errors[sample] *
                         feature(shard->first_sample + sample, number * BUCKET + i) / BATCH;
    return bucket;
}

static inline void update(struct state *state, const double *gradient)
{
    for (int i = 0; i < WEIGHTS; i++) {
        state->velocity[i] = momentum * state->velocity[i] + gradient[i];
        state->weights[i] -= learning_rate * state->velocity[i];
    }
    state->step++;
}

/* The loss on samples that no step had, and a checksum of the weights with all its bits. */
static inline void report(const vb_comm *comm, const struct state *state)
{
    double loss = 0, checksum = 0;
    for (int sample = 1; sample <= BATCH; sample++)
        loss += pow(prediction_error(state, -sample), 2) / BATCH;
    for (int i = 0; i < WEIGHTS; i++)
        checksum += state->weights[i] * (i + 1);
    printf("rank %d of %d: loss %.9e, weights %a\n", vb_rank(comm), vb_size(comm), loss, checksum);
}
