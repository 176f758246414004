/* Where Verbena wins: `scripts/mpi-compare --table` measures and prints these rows.
 *
 * A row has the blocking form, and then the non-blocking one. Each has a character for every size
 * of a block from 8 bytes to 16 MiB, which holds up to the next size: + carries, and . passes on. A
 * call whose ranks share no size has one character. */
#include "policy.h"

// clang-format off
const char policy_wins[COLLECTIVE_COUNT][2][SIZE_COUNT + 1] = {
    /*                         8      1K        1M  16M  8      1K        1M  16M */
#ifdef OPEN_MPI
    [BARRIER] =              {"+", "."},
    [BCAST] =                {"+++.++++.+++++++++++++", "...............+++++++"},
    [REDUCE] =               {"++++++++.+++++++++++++", ".............+++++++++"},
    [ALLREDUCE] =            {"++++++++++++++++++++++", ".............+++++++++"},
    [REDUCE_SCATTER_BLOCK] = {"++++++++++++++++++++++", "............++++++++++"},
    [REDUCE_SCATTER] =       {"++++++++++++++++++++++", "............++++++++++"},
    [GATHER] =               {"++++++++.+++++++++++++", "...............+++++++"},
    [SCATTER] =              {"++++++++.+++++++++++++", "...............+++++++"},
    [ALLGATHER] =            {"++++++++++++++++++++++", "...............+++++++"},
    [ALLGATHERV] =           {"++++++++++++++++++++++", "...............+++++++"},
    [ALLTOALL] =             {"++++++++.+++++++++++++", "................++++++"},
    [GATHERV] =              {".", "."},
    [SCATTERV] =             {".", "."},
    [ALLTOALLV] =            {".", "."},
#else
    [BARRIER] =              {"+", "."},
    [BCAST] =                {".....................+", "..............++++++++"},
    [REDUCE] =               {"++++++++....++++++++++", "...........+++++++++++"},
    [ALLREDUCE] =            {"++++++++...+++++++++++", "...........+++++++++++"},
    [REDUCE_SCATTER_BLOCK] = {"++++++++++++++++++++++", ".............+++++++++"},
    [REDUCE_SCATTER] =       {"++++++++++++++++++++++", ".............+++++++++"},
    [GATHER] =               {"++++++++++++++++++++++", "..............++++++++"},
    [SCATTER] =              {"++++++++++++++++++++++", "..............++++++++"},
    [ALLGATHER] =            {"++++++++++++++++++++++", "..............++++++++"},
    [ALLGATHERV] =           {"++++++++++++++++++++++", "............++++++++++"},
    [ALLTOALL] =             {"++++++++++++++++++++++", "...............+++++++"},
    [GATHERV] =              {"+", "."},
    [SCATTERV] =             {".", "."},
    [ALLTOALLV] =            {"+", "."},
#endif
};
// clang-format on
