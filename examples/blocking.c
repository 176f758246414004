/* Data-parallel training at its simplest: compute the whole gradient, and then sum it.
 *
 *     verbena run -n 4 build/examples/blocking
 */
#include "model.h"

static void train_step(vb_comm *comm, struct state *state, double *gradient)
{
    struct shard shard = forward(state, vb_rank(comm), vb_size(comm));
    for (int i = 0; i < BUCKETS; i++)
        backward(&shard, i, gradient);
    check(vb_allreduce(comm, gradient, gradient, WEIGHTS, VB_F64, VB_SUM, NULL, NULL));
    update(state, gradient);
}

int main(int argc, char **argv)
{
    static struct state state;
    int64_t steps = parse_steps(argc, argv);
    vb_comm *comm;
    void *gradient;
    check(vb_init(NULL, &comm));
    check(vb_alloc(comm, WEIGHTS * sizeof(double), &gradient));

    while (state.step < steps)
        train_step(comm, &state, gradient);

    report(comm, &state);
    check(vb_free(comm, gradient));
    check(vb_finalize(comm));
    return EXIT_SUCCESS;
}
