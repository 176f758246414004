#include "perf/flag.h"

#include <math.h>

#include "base/error.h"
#include "base/text.h"
#include "config/table.h"

vb_status flag_integer(const char *text, int least, int most, int *value)
{
    int64_t number;
    if (!span_to_integer(span_of(text), least, most, &number))
        return FAIL(VB_ERR_INVALID, "\"%.200s\" is not a whole number from %d to %d", text, least,
                    most);
    *value = (int)number;
    return VB_OK;
}

vb_status flag_positive(const char *text, double *value)
{
    double number;
    if (!span_to_real(span_of(text), &number) || !isfinite(number) || number <= 0)
        return FAIL(VB_ERR_INVALID, "\"%.200s\" is not a number above 0", text);
    *value = number;
    return VB_OK;
}

vb_status flag_size(const char *text, size_t *bytes)
{
    static const struct setting size = {"", .type = SETTING_SIZE, .max = 1024 * GIB};
    int64_t number;
    if (setting_parse_number(&size, span_of(text), &number) != VB_OK)
        return FAIL(VB_ERR_INVALID,
                    "\"%.200s\" is not a size from 0 to 1024G, such as 512, 64K or 1.5M", text);
    *bytes = number;
    return VB_OK;
}

vb_status flag_message_size(const char *text, size_t *bytes)
{
    if (flag_size(text, bytes) != VB_OK || *bytes < 1 || *bytes > GIB)
        return FAIL(VB_ERR_INVALID, "\"%.200s\" is not a size from 1 to 1G, such as 512 or 64K",
                    text);
    return VB_OK;
}

vb_status flag_check_sizes(size_t first, size_t last)
{
    if (first > last)
        return FAIL(VB_ERR_INVALID, "the first size (-b, %s) is above the last (-e, %s)",
                    text_bytes(first).text, text_bytes(last).text);
    return VB_OK;
}

vb_status flag_choice(const char *text, const char *const *names, int *index)
{
    char list[256] = "";
    for (int i = 0; names[i]; i++) {
        if (span_equals(span_of(text), names[i])) {
            *index = i;
            return VB_OK;
        }
        text_append(list, sizeof list, "%s%s", i ? ", " : "", names[i]);
    }
    return FAIL(VB_ERR_INVALID, "\"%.200s\" is not one of %s", text, list);
}

vb_status flag_refuse(const char *program, const struct flag_row *row, const char *text)
{
    if (row->value && span_equals(span_of(text), row->value))
        return VB_OK;
    return FAIL(VB_ERR_INVALID, "this flag of %s is not supported: %s%s%s", program,
                row->why_refused, row->value ? "; it may only be " : "", row->value ?: "");
}
