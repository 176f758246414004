#include "perf/collectives/variables.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "config/span.h"

/* nccl-tests passes a run that reaches this share of the threshold. */
#define MIN_BW_TOLERANCE 0.9

static vb_status refuse(const char *variable, const char *allowed)
{
    return FAIL(VB_ERR_INVALID, "%s is \"%s\", but must be %s", variable,
                span_show(span_of_variable(variable)).text, allowed);
}

static bool take_prefix(struct span *text, const char *prefix)
{
    size_t length = strlen(prefix);
    if ((size_t)text->length < length || strncasecmp(text->start, prefix, length) != 0)
        return false;
    *text = span_between(text->start + length, span_end(*text));
    return true;
}

/* The base is as strtol's. */
static bool read_operand(struct span text, int base, int *operand)
{
    char *end;
    long long number = strtoll(text.start, &end, base);
    *operand = (int)(number & INT_MAX);
    return text.length && end == span_end(text) && number >= 0 && number <= UINT32_MAX;
}

static bool read_split(struct span text, struct split *split)
{
    static const char *const spellings[][2] = {
        {"&", "AND"}, {"|", "OR"}, {"%", "MOD"}, {"/", "DIV"}};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        if (!take_prefix(&text, spellings[i][0]) && !take_prefix(&text, spellings[i][1]))
            continue;
        split->operation = *spellings[i][0];
        int base = take_prefix(&text, "0b") ? 2 : 0;
        return read_operand(text, base, &split->operand) &&
               (split->operand || strchr("&|", split->operation));
    }
    return false;
}

vb_status variables_read(struct sweep_options *options)
{
    struct span mask = span_of_variable("NCCL_TESTS_SPLIT_MASK"),
                split = span_of_variable("NCCL_TESTS_SPLIT"),
                bandwidth = span_of_variable("NCCL_TESTS_MIN_BW"),
                device = span_of_variable("NCCL_TESTS_DEVICE");
    if (mask.length) {
        options->split.operation = '&';
        if (!read_operand(mask, 16, &options->split.operand))
            return refuse("NCCL_TESTS_SPLIT_MASK", "a hexadecimal number, such as 0x7");
    } else if (split.length && !read_split(split, &options->split)) {
        return refuse("NCCL_TESTS_SPLIT",
                      "AND, OR, MOD or DIV and a number, which is above 0 for the last two");
    }

    double least = 0;
    if (bandwidth.length && (!span_to_real(bandwidth, &least) || !isfinite(least)))
        return refuse("NCCL_TESTS_MIN_BW", "a number of GB/s");
    options->site_busbw = MAX(least, 0) * MIN_BW_TOLERANCE;

    int64_t gpu = -1;
    if (device.length && !span_to_integer(device, -1, INT_MAX, &gpu))
        return refuse("NCCL_TESTS_DEVICE", "the number of a GPU");
    options->first_gpu = (int)gpu;
    return VB_OK;
}

int split_color(struct split split, int process)
{
    switch (split.operation) {
    case '&':
        return process & split.operand;
    case '|':
        return process | split.operand;
    case '%':
        return process % split.operand;
    case '/':
        return process / split.operand;
    default:
        return 0;
    }
}
