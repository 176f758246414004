/* The smallest program: each rank adds its number to a sum.
 *
 *     verbena run -n 4 build/examples/allreduce
 */
#include <stdio.h>
#include <stdlib.h>
#include <verbena.h>

#define COUNT 1000

static void check(vb_status status)
{
    if (status != VB_OK) {
        fprintf(stderr, "%s\n", vb_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    vb_comm *comm;
    check(vb_init(NULL, &comm));

    /* Any memory works, but pool memory is sent without a copy. */
    void *memory;
    check(vb_alloc(comm, COUNT * sizeof(float), &memory));
    float *values = memory;
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)vb_rank(comm) + 1;

    check(vb_allreduce(comm, values, values, COUNT, VB_F32, VB_SUM, NULL, NULL));
    printf("rank %d of %d: the sum is %g\n", vb_rank(comm), vb_size(comm), values[COUNT - 1]);

    check(vb_free(comm, values));
    check(vb_finalize(comm));
    return EXIT_SUCCESS;
}
