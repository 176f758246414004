/* How many bytes each rank sends to each in alltoallv, as the NCCL_TESTS_ALLTOALLV_* variables say:
 * either a file gives them, or a rank sends more to a peer the farther ahead in the ring that is.
 */
#pragma once

#include "base/util.h"
#include "verbena.h"

struct traffic_matrix {
    size_t *cells; /* the file's, by sender and then receiver; or NULL */
    int dimension;
    double spread; /* from 0, the same to all, to 1, in proportion to the distance */
    bool prints_summary;
};

/* Free the cells in any case. */
vb_status traffic_matrix_read(struct traffic_matrix *matrix);
/* `total` is what each rank has to share out, if there is no file. */
size_t traffic_matrix_bytes(const struct traffic_matrix *matrix, int from, int to, int ranks,
                            size_t total);

struct traffic_load {
    size_t sent, received;
};
struct traffic_load traffic_matrix_load(const struct traffic_matrix *matrix, int rank, int ranks,
                                        size_t total);
/* The most that any rank sends, or receives. */
size_t traffic_matrix_most(const struct traffic_matrix *matrix, int ranks, size_t total);
