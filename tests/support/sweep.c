#include "tests/support/sweep.h"

#include <stdlib.h>

#include "base/util.h"

#define IN_FLIGHT_MAX 4

/* Their number is prime, so that cycling through them and the algorithms pairs each with each. */
static const struct {
    enum form form;
    bool uneven;
} forms[] = {
    {FORM_ALLREDUCE},      {FORM_BROADCAST}, {FORM_ALLGATHER, true},
    {FORM_REDUCE_SCATTER}, {FORM_SEND_RECV}, {FORM_ALLTOALL, true},
    {FORM_ALLREDUCE_LIST}, {FORM_GATHER},    {FORM_SCATTER, true},
    {FORM_REDUCE},         {FORM_ALLREDUCE}, {FORM_ALLGATHER},
    {FORM_BARRIER},        {FORM_ALLTOALL},  {FORM_REDUCE_SCATTER, true},
    {FORM_GATHER, true},   {FORM_SCATTER},   {FORM_ALLREDUCE},
    {FORM_ALLREDUCE},
};
#define FORMS COUNT_OF(forms)
_Static_assert(COUNT_OF(forms) * ALGO_COUNT == SWEEP_CYCLE, "see sweep.h");

static uint64_t number_from_environment(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 0) : otherwise;
}

/* Thresholds get tuned, so this aims at every power of two, at three times each (48 bytes is one),
 * and at multiples of the chunk, as well as in between. */
static size_t draw_bytes(uint64_t *random, size_t max_bytes)
{
    size_t power = (size_t)1 << random_below(random, 64 - __builtin_clzll(max_bytes));
    size_t chunk = number_from_environment("VERBENA_CHUNK_BYTES", 0);
    switch (random_below(random, 8)) {
    case 0:
        return power * 3;
    case 1:
    case 2:
        return power + random_below(random, power);
    case 3:
        return (chunk ? chunk : power) * (1 + random_below(random, 9));
    case 4:
        return random_below(random, max_bytes);
    default:
        return power;
    }
}

static size_t draw_count(uint64_t *random, const struct trial *trial, size_t ranks,
                         size_t max_bytes)
{
    if (random_below(random, 10) == 0)
        return random_below(random, 2) ? 0 : random_below(random, ranks + 1);

    size_t width = vb_dtype_size(trial->dtype);
    size_t count = draw_bytes(random, max_bytes) / width;
    bool one_block = trial->form == FORM_ALLREDUCE || trial->form == FORM_REDUCE ||
                     trial->form == FORM_BROADCAST || trial->form == FORM_SEND_RECV;
    /* The size may be that of the whole buffer, or of one rank's part. */
    if (random_below(random, 3) == 0)
        count = one_block ? count * ranks : count / ranks;
    size_t limit = max_bytes / width / (one_block ? 1 : ranks);
    while (count > limit)
        count /= 2;
    count += random_below(random, 3);
    return count ? count - 1 : 0;
}

static struct trial draw_trial(uint64_t *random, size_t index, int ranks, const struct sweep *sweep)
{
    struct trial trial = {
        .form = forms[index % FORMS].form,
        .uneven = forms[index % FORMS].uneven,
        .algo = index % ALGO_COUNT,
        .inexact = sweep->deterministic,
    };
    trial.seed = random_next(random);
    trial.root = (int)random_below(random, ranks);
    trial.in_pool = random_below(random, 4) == 0;
    /* Floats have the most ways to go wrong, so half of the reductions are sure to get one. */
    bool needs_float = form_reduces(trial.form) && random_below(random, 2);
    do {
        trial.dtype = random_below(random, DTYPE_COUNT);
        trial.op = form_reduces(trial.form) ? random_below(random, OP_COUNT) : VB_SUM;
    } while (!type_takes(trial.dtype, trial.op) || (needs_float && !type_is_float(trial.dtype)));
    trial.count = draw_count(random, &trial, ranks, sweep->max_bytes);

    if (sweep->deterministic && form_reduces(trial.form))
        trial.algo = (vb_algo[]){VB_ALGO_AUTO, VB_ALGO_DIRECT, VB_ALGO_LOCAL}[index % 3];
    return trial;
}

void sweep_run(vb_comm *comm, struct sweep sweep)
{
    uint64_t random = number_from_environment("SWEEP_SEED", 0);
    uint64_t shapers[] = {sweep.seed, vb_size(comm), job_network(), sweep.max_bytes};
    for (size_t i = 0; i < COUNT_OF(shapers); i++)
        random = random_next(&random) ^ shapers[i];
    uint64_t own_random = random ^ (uint64_t)(vb_rank(comm) + 1) << 32;

    size_t index = random_below(&random, SWEEP_CYCLE);
    size_t end = index + sweep.trials * number_from_environment("SWEEP_SCALE", 1);
    while (index < end) {
        struct trial_run *runs[IN_FLIGHT_MAX];
        size_t batch = random_below(&random, 2) ? 1 : 1 + random_below(&random, IN_FLIGHT_MAX);
        size_t started = 0;
        for (; batch && index < end; batch--, index++) {
            struct trial trial = draw_trial(&random, index, vb_size(comm), &sweep);
            bool blocking = random_below(&own_random, 2);
            runs[started++] = trial_start(comm, &trial, blocking);
            if (blocking)
                trial_finish(runs[--started]);
        }
        while (started) {
            size_t pick = random_below(&own_random, started);
            trial_finish(runs[pick]);
            runs[pick] = runs[--started];
        }
    }
}
