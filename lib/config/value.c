/* A setting's value, from text and back. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "config/endpoint.h"
#include "config/name_filter.h"
#include "config/ring_order.h"
#include "config/table.h"

/* Off and on alternate. */
static const char *const switch_names[] = {"0",  "1",  "false", "true", "off",
                                           "on", "no", "yes",   NULL};
static const char size_units[] = "KMGT";

static bool is_text(const struct setting *setting)
{
    return setting->type >= SETTING_TEXT;
}

static bool parse_choice(struct span text, const char *const *choices, int64_t *index)
{
    for (*index = 0; choices[*index]; ++*index)
        if (span_equals(text, choices[*index]))
            return true;
    return false;
}

static bool parse_alias(struct span text, const struct setting *setting, int64_t *index)
{
    if (!setting->aliases || !parse_choice(text, setting->aliases, index))
        return false;
    int64_t count = 1;
    while (setting->choices[count])
        count++;
    *index %= count;
    return true;
}

static bool parse_set(struct span list, const char *const *choices, int64_t *bits)
{
    *bits = 0;
    int64_t index;
    for (struct span item; span_next_item(&list, &item); *bits |= INT64_C(1) << index)
        if (!parse_choice(item, choices, &index))
            return false;
    return *bits != 0;
}

/* K, KB and KiB all mean 1024. */
static bool parse_unit(struct span text, double *bytes)
{
    *bytes = 1;
    if (!text.length || span_equals(text, "B"))
        return true;
    const char *unit = strchr(size_units, toupper((unsigned char)*text.start));
    if (!unit)
        return false;
    *bytes = (double)(KIB << 10 * (unit - size_units));
    struct span rest = {text.start + 1, text.length - 1};
    return !rest.length || span_equals(rest, "B") || span_equals(rest, "iB") ||
           span_equals(rest, "i");
}

static bool parse_size(struct span text, const struct setting *setting, int64_t *bytes)
{
    struct span digits = {text.start, 0};
    while (digits.length < text.length && strchr("0123456789.", text.start[digits.length]))
        digits.length++;
    double amount, unit;
    if (!span_to_real(digits, &amount) ||
        !parse_unit(span_between(span_end(digits), span_end(text)), &unit) ||
        (unit == 1 && memchr(digits.start, '.', digits.length)))
        return false;
    amount *= unit;
    bool in_range = amount >= (double)setting->min && amount <= (double)setting->max;
    if ((amount > 0 && amount < 1) || (!in_range && amount != (double)setting->initial))
        return false;
    *bytes = (int64_t)amount;
    return true;
}

static bool parse_number(const struct setting *setting, struct span text, int64_t *number)
{
    switch (setting->type) {
    case SETTING_SIZE:
        return parse_size(text, setting, number);
    case SETTING_SWITCH:
        if (!parse_choice(text, switch_names, number))
            return false;
        *number %= 2;
        return true;
    case SETTING_CHOICE:
        return parse_choice(text, setting->choices, number) || parse_alias(text, setting, number);
    case SETTING_SET:
        return parse_set(text, setting->choices, number);
    default:
        return span_to_integer(text, setting->min, setting->max, number);
    }
}

static bool check_text(const struct setting *setting, char *text)
{
    struct endpoint endpoint;
    switch (setting->type) {
    case SETTING_FILTER:
        return name_filter_is_valid(text);
    case SETTING_HOST:
        return endpoint_parse_host(span_of(text), &endpoint);
    case SETTING_ENDPOINTS:
        return endpoints_parse_first(text, &endpoint) > 0;
    case SETTING_PORTS:
        return port_range_parse(text, &(struct port_range){0});
    case SETTING_ORDER:
        return ring_order_normalize(text);
    default:
        return true;
    }
}

static vb_status refuse(const struct setting *setting, struct span value)
{
    char allowed[256];
    setting_describe_allowed(setting, allowed, sizeof allowed);
    return FAIL(VB_ERR_INVALID, "%s is \"%s\", but must be %s", setting->variable,
                span_show(value).text, allowed);
}

vb_status setting_parse_number(const struct setting *setting, struct span text, int64_t *number)
{
    int64_t parsed;
    if (!parse_number(setting, text, &parsed))
        return refuse(setting, text);
    *number = parsed;
    return VB_OK;
}

static vb_status parse_into(const struct setting *setting, const char *text, void *field)
{
    struct span value = span_of(text);
    if (value.length >= SETTING_TEXT_MAX)
        return FAIL(VB_ERR_INVALID, "%s has %d bytes, but may have at most %d", setting->variable,
                    value.length, SETTING_TEXT_MAX - 1);
    if (is_text(setting)) {
        char copy[SETTING_TEXT_MAX];
        snprintf(copy, sizeof copy, "%.*s", value.length, value.start);
        if (value.length && !check_text(setting, copy))
            return refuse(setting, value);
        text_copy(field, SETTING_TEXT_MAX, copy);
    } else if (setting->type == SETTING_FRACTION) {
        double fraction = 0;
        if (value.length && !(span_to_real(value, &fraction) && fraction >= 0 && fraction <= 1))
            return refuse(setting, value);
        *(double *)field = fraction;
    } else {
        int64_t number = setting->initial;
        if (value.length)
            TRY(setting_parse_number(setting, value, &number));
        *(int64_t *)field = number;
    }
    return VB_OK;
}

vb_status setting_parse(const struct setting *setting, const char *text, struct settings *settings)
{
    return parse_into(setting, text, (char *)settings + setting->offset);
}

vb_status setting_check(const struct setting *setting, const char *text)
{
    union {
        int64_t number;
        double fraction;
        char text[SETTING_TEXT_MAX];
    } trial;
    return parse_into(setting, text, &trial);
}

static void append_choices(char *text, size_t capacity, const char *const *choices, int64_t bits,
                           const char *separator)
{
    const char *before = "";
    for (int i = 0; choices[i]; i++) {
        if (bits >> i & 1) {
            text_append(text, capacity, "%s%s", before, choices[i]);
            before = separator;
        }
    }
}

void setting_format(const struct setting *setting, const struct settings *settings, char *text,
                    size_t capacity)
{
    const void *field = (const char *)settings + setting->offset;
    if (is_text(setting)) {
        text_copy(text, capacity, setting->secret && *(const char *)field ? "(hidden)" : field);
        return;
    }
    if (setting->type == SETTING_FRACTION) {
        text_copy(text, capacity, real_spell(*(const double *)field).text);
        return;
    }
    int64_t number = *(const int64_t *)field;
    text[0] = '\0';
    if (setting->type == SETTING_CHOICE)
        text_copy(text, capacity, setting->choices[number]);
    else if (setting->type == SETTING_SET)
        append_choices(text, capacity, setting->choices, number, ",");
    else if (setting->type != SETTING_INTEGER || number >= setting->min)
        text_append(text, capacity, "%" PRId64, number);
}

void setting_describe_allowed(const struct setting *setting, char *text, size_t capacity)
{
    text[0] = '\0';
    switch (setting->type) {
    case SETTING_INTEGER:
        text_append(text, capacity, "an integer from %" PRId64 " to %" PRId64, setting->min,
                    setting->max);
        break;
    case SETTING_SIZE:
        if (setting->initial < setting->min)
            text_append(text, capacity, "%" PRId64 ", or ", setting->initial);
        text_append(text, capacity, "a size from %s to %s, in bytes or with K, M or G",
                    text_bytes(setting->min).text, text_bytes(setting->max).text);
        break;
    case SETTING_SWITCH:
        text_copy(text, capacity, "0 or 1 (or false/true, off/on, no/yes)");
        break;
    case SETTING_CHOICE:
    case SETTING_SET:
        text_copy(text, capacity, setting->type == SETTING_SET ? "a comma list from " : "one of ");
        append_choices(text, capacity, setting->choices, ~INT64_C(0), ", ");
        break;
    case SETTING_FRACTION:
        text_copy(text, capacity, "a number from 0 to 1");
        break;
    case SETTING_TEXT:
        text_copy(text, capacity, "text");
        break;
    case SETTING_FILTER:
        text_copy(text, capacity,
                  "a comma list of prefix or prefix:port, after an optional ^ (exclude) and = "
                  "(whole names)");
        break;
    case SETTING_HOST:
        text_copy(text, capacity, "a host name or an IP address, without a port");
        break;
    case SETTING_ENDPOINTS:
        text_append(text, capacity, "a comma list of up to %d host:port or [IPv6]:port",
                    ENDPOINTS_MAX);
        break;
    case SETTING_PORTS:
        text_copy(text, capacity, "two ports from 1 to 65535 as LOW-HIGH, such as 40000-40099");
        break;
    case SETTING_ORDER:
        text_append(text, capacity,
                    "a comma list with each local rank once, such as 0,2,1,3, of up to %d",
                    RING_ORDER_MAX);
        break;
    }
}
