/* Shared memory copies in another way into a buffer that it has prefetched, which happens only once
 * a call has been repeated for a whole round of the slots. */
#include "base/util.h"
#include "tests/support/job.h"

#define REPEATS 40

JOB(prefetch, repeated_calls_deliver_their_own_bytes, .ranks = 2, .networks = ON_SHM)
{
    static const size_t sizes[] = {2 * KIB + 1, 4 * KIB, 7001, 8 * KIB, 3000, 8 * KIB + 1, 100};
    static uint8_t in[9 * KIB], out[2 * sizeof in];
    for (size_t call = 0; call < REPEATS * COUNT_OF(sizes); call++) {
        size_t bytes = sizes[call / REPEATS];
        for (size_t i = 0; i < bytes; i++)
            in[i] = (call + rank + i) % 251;
        MUST(vb_allgather(comm, in, out, bytes, VB_U8, NULL, NULL));
        for (size_t i = 0; i < 2 * bytes; i++)
            CHECK_EQ(out[i], (call + i / bytes + i % bytes) % 251);
    }
}
