/* A round-robin tournament: each rank meets each other once, and at most one in a round. */
#pragma once

static inline int pairs_rounds(int ranks)
{
    return ranks % 2 ? ranks : ranks - 1;
}

/* -1 if the rank sits this round out. The two ranks of a pair add up to the round's number, and the
 * one that would meet itself gets the last rank, if there is an even number of them. */
static inline int pairs_partner(int ranks, int round, int rank)
{
    int circle = pairs_rounds(ranks);
    if (rank == circle)
        return round % 2 ? (round + circle) / 2 : round / 2;
    int partner = (round + circle - rank) % circle;
    return partner != rank ? partner : ranks > circle ? circle : -1;
}
