#include "perf/flag.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"
#include "config/span.h"

#define FLAG_SIZE_MAX (1024 * GIB)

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
    static const char *const units[][3] = {
        {"", "B", "B"}, {"K", "KB", "KiB"}, {"M", "MB", "MiB"}, {"G", "GB", "GiB"}};
    char *end;
    double number = strtod(text, &end);
    for (int power = 0; end != text && power < (int)COUNT_OF(units); power++) {
        double size = ldexp(number, 10 * power);
        for (size_t i = 0; i < COUNT_OF(units[power]); i++) {
            if (span_equals(span_of(end), units[power][i]) && size >= 0 && size <= FLAG_SIZE_MAX) {
                *bytes = (size_t)size;
                return VB_OK;
            }
        }
    }
    return FAIL(VB_ERR_INVALID,
                "\"%.200s\" is not a size from 0 to 1024G, such as 512, 64K or 1.5M", text);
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
