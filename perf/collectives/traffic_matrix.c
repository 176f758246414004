#include "perf/collectives/traffic_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "config/file.h"
#include "config/span.h"
#include "perf/collectives/operations.h"

#define PREFIX "NCCL_TESTS_ALLTOALLV_"
#define BLANKS " \t\r"
#define CELL_BYTES_MAX (1024 * GIB)

static size_t align_down(double bytes)
{
    return (size_t)bytes / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT;
}

/* As in nccl-tests, a value outside the range counts as its nearest end. */
static vb_status read_number(const char *variable, double most, double *value)
{
    struct span text = span_of_variable(variable);
    if (text.length && (!span_to_real(text, value) || !isfinite(*value)))
        return FAIL(VB_ERR_INVALID, "%s is \"%s\", but must be a number", variable,
                    span_show(text).text);
    *value = MIN(MAX(*value, 0), most);
    return VB_OK;
}

/* The row has room for `capacity` cells, and any more are only counted. */
static vb_status parse_row(char *line, double scale, size_t *row, int capacity, int *count)
{
    *count = 0;
    for (char *rest, *word = strtok_r(line, BLANKS, &rest); word;
         word = strtok_r(NULL, BLANKS, &rest), ++*count) {
        double bytes;
        if (!span_to_real(span_of(word), &bytes) ||
            !(bytes >= 0 && bytes * scale <= CELL_BYTES_MAX))
            return FAIL(VB_ERR_INVALID, "\"%s\" is not a number of bytes; spaces part the numbers",
                        span_show(span_of(word)).text);
        if (*count < capacity)
            row[*count] = align_down(bytes * scale);
    }
    return VB_OK;
}

static vb_status parse_matrix(char *text, double scale, struct traffic_matrix *matrix)
{
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    int rows = 0;
    for (struct span lines = span_of(text), line; span_next_part(&lines, '\n', &line);)
        rows++;
    if (!rows)
        return FAIL(VB_ERR_INVALID, "it has no numbers");
    matrix->dimension = rows;
    for (int number = 1, row = 0, count; text; number++, row += count > 0) {
        /* Row by row, so that a long file of another kind fails before it takes much memory. */
        size_t *cells = heap_resize(matrix->cells, (size_t)(row + 1) * rows, sizeof *cells);
        if (!cells)
            return VB_ERR_NOMEM;
        matrix->cells = cells;
        TRY(WITHIN(parse_row(strsep(&text, "\n"), scale, cells + (size_t)row * rows, rows, &count),
                   "line %d", number));
        if (count && count != rows)
            return FAIL(VB_ERR_INVALID, "line %d has %d numbers, but a square of %d rows needs %d",
                        number, count, rows, rows);
    }
    return VB_OK;
}

vb_status traffic_matrix_read(struct traffic_matrix *matrix)
{
    double scale = 1, prints = 0;
    *matrix = (struct traffic_matrix){.spread = 1};
    TRY(read_number(PREFIX "SPREAD", 1, &matrix->spread));
    TRY(read_number(PREFIX "MATRIX_SCALE", INFINITY, &scale));
    TRY(read_number(PREFIX "PRINT_SUMMARY", 1, &prints));
    matrix->prints_summary = prints > 0;
    struct span name = span_of_variable(PREFIX "MATRIX_FILE");
    if (!name.length)
        return VB_OK;

    char *path = span_copy(name), *text = NULL;
    size_t bytes;
    vb_status status = path ? file_read(path, "a matrix", GIB, &text, &bytes) : VB_ERR_NOMEM;
    if (status == VB_OK && strlen(text) != bytes)
        status = FAIL(VB_ERR_INVALID, "%s is not plain text; save it as UTF-8", path);
    if (status == VB_OK)
        status = WITHIN(parse_matrix(text, scale, matrix), "%s", path);
    free(text);
    free(path);
    return WITHIN(status, PREFIX "MATRIX_FILE");
}

size_t traffic_matrix_bytes(const struct traffic_matrix *matrix, int from, int to, int ranks,
                            size_t total)
{
    if (matrix->cells)
        return matrix->cells[(size_t)from * matrix->dimension + to];
    if (ranks == 1)
        return align_down((double)total);
    double distance = (to - from + ranks) % ranks, all_distances = ranks * (ranks - 1.0) / 2;
    return align_down((1 - matrix->spread) * ((double)total / ranks) +
                      matrix->spread * (distance * (double)total / all_distances));
}

struct traffic_load traffic_matrix_load(const struct traffic_matrix *matrix, int rank, int ranks,
                                        size_t total)
{
    struct traffic_load load = {0};
    for (int peer = 0; peer < ranks; peer++) {
        load.sent += traffic_matrix_bytes(matrix, rank, peer, ranks, total);
        load.received += traffic_matrix_bytes(matrix, peer, rank, ranks, total);
    }
    return load;
}

size_t traffic_matrix_most(const struct traffic_matrix *matrix, int ranks, size_t total)
{
    size_t most = 0;
    /* Without a file, all ranks have the same load. */
    for (int rank = 0; rank < (matrix->cells ? ranks : 1); rank++) {
        struct traffic_load load = traffic_matrix_load(matrix, rank, ranks, total);
        most = MAX(most, MAX(load.sent, load.received));
    }
    return most;
}
