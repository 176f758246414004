/* Where Verbena wins: `scripts/mpi-compare --table` measures and prints these rows.
 *
 * A row has the blocking form, and then the non-blocking one. Each has a character for every size
 * of a block from 8 bytes to 16 MiB: + carries, and . passes on. It also holds for the sizes down
 * to just over half of that, since Verbena changes its method just over a power of two. A call
 * whose ranks share no size has one character.
 *
 * The barrier is not measured. Verbena's is a little quicker, but it lets the ranks out in another
 * order than MPI's, which makes the short call after it take up to 1.6 times as long. */
#include "policy.h"

#define SMALLEST_SIZE_LOG2 3
#define SIZE_COUNT 22

uint64_t policy_losses[COLLECTIVE_COUNT][2];

// clang-format off
static const char wins[COLLECTIVE_COUNT][2][SIZE_COUNT + 1] = {
    /*                         8      1K        1M  16M  8      1K        1M  16M */
    [BARRIER] =              {".", "."},
#ifdef OPEN_MPI
    [BCAST] =                {"++++++++++++++++++++++", ".................+++++"},
    [REDUCE] =               {"++++++++..++++++++++++", "..............++++++++"},
    [ALLREDUCE] =            {"++++++++++++++++++++++", "..............++++++++"},
    [REDUCE_SCATTER_BLOCK] = {"++++++++++++++++++++++", "..............++++++++"},
    [REDUCE_SCATTER] =       {".........+++++++++++++", "..............++++++++"},
    [GATHER] =               {"++++++++..++++++++++++", "................++++++"},
    [SCATTER] =              {".++++++++++++++.++++++", ".................+++++"},
    [ALLGATHER] =            {"++++++++++++++.....+++", "................++++++"},
    [ALLGATHERV] =           {"..........++++.....+++", "................++++++"},
    [ALLTOALL] =             {"+++++++++++++......+++", "..................++++"},
    [GATHERV] =              {".", "."},
    [SCATTERV] =             {".", "."},
    [ALLTOALLV] =            {".", "."},
#else
    [BCAST] =                {"+++++++..............+", "................++++++"},
    [REDUCE] =               {"+++++++.....++++++++++", "............++++++++++"},
    [ALLREDUCE] =            {"++++++++++++++++++++++", "............++++++++++"},
    [REDUCE_SCATTER_BLOCK] = {"++++++++++++++++++++++", "..............++++++++"},
    [REDUCE_SCATTER] =       {"++++++++++++++++++++++", "..............++++++++"},
    [GATHER] =               {"++++++++++++++++++++++", "................++++++"},
    [SCATTER] =              {"++++++++++++++++++++++", "................++++++"},
    [ALLGATHER] =            {"++++++++++++++++++++++", "..............++++++++"},
    [ALLGATHERV] =           {"++++++++++++++++++++++", "..............++++++++"},
    [ALLTOALL] =             {"++++++++++++++++...+++", "..................++++"},
    [GATHERV] =              {".", "."},
    [SCATTERV] =             {".", "."},
    [ALLTOALLV] =            {"+", "."},
#endif
};
// clang-format on

/* The first character also holds for all smaller sizes, and the last for all larger ones. */
static uint64_t losses_of(const char *row)
{
    uint64_t losses = 0;
    for (int bit = 0; bit < 64; bit++) {
        losses |= (uint64_t)(*row == '.') << bit;
        row += bit + 1 >= SMALLEST_SIZE_LOG2 && row[1];
    }
    return losses | UINT64_C(1) << 63; /* with no data, MPI returns at once */
}

void policy_start(void)
{
    for (enum collective kind = 0; kind < COLLECTIVE_COUNT && !layer.carries_all; kind++)
        for (int form = 0; form < 2; form++)
            policy_losses[kind][form] = losses_of(wins[kind][form]);
    /* Hosts may have builds with different tables. */
    PMPI_Allreduce(MPI_IN_PLACE, policy_losses, 2 * COLLECTIVE_COUNT, MPI_UINT64_T, MPI_BOR,
                   MPI_COMM_WORLD);
}
