/* Data-parallel training in which each bucket of the gradient travels while the next is computed.
 * It marks its steps, so that statistics can be recorded for each.
 *
 *     verbena run -n 4 build/examples/overlap
 */
#include "model.h"

static void train_step(vb_comm *comm, struct state *state, double *gradient)
{
    struct shard shard = forward(state, vb_rank(comm), vb_size(comm));
    vb_work *work[BUCKETS];
    for (int i = 0; i < BUCKETS; i++) {
        double *bucket = backward(&shard, i, gradient);
        check(vb_allreduce(comm, bucket, bucket, BUCKET, VB_F64, VB_SUM, NULL, &work[i]));
    }
    for (int i = 0; i < BUCKETS; i++)
        check(vb_wait(work[i]));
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

    while (state.step < steps) {
        check(vb_step_begin(comm, state.step));
        train_step(comm, &state, gradient);
        check(vb_step_end(comm));
    }

    report(comm, &state);
    check(vb_free(comm, gradient));
    check(vb_finalize(comm));
    return EXIT_SUCCESS;
}
