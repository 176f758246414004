/* A setting is one row of one table. Parsing, messages and the reference page all come from it. */
#pragma once

#include "config/resolved.h"
#include "config/span.h"

enum setting_type {
    /* An int64_t in struct settings. */
    SETTING_INTEGER,
    SETTING_SIZE,
    SETTING_SWITCH,
    SETTING_CHOICE,   /* the index of one of `choices` */
    SETTING_SET,      /* a bit for each of `choices` */
    SETTING_FRACTION, /* a double, from 0 to 1 */
    /* SETTING_TEXT_MAX chars. */
    SETTING_TEXT,
    SETTING_FILTER,
    SETTING_HOST,
    SETTING_ENDPOINTS,
    SETTING_ORDER,
    SETTING_PORTS,
};

struct setting {
    const char *variable;
    size_t offset; /* in struct settings */
    enum setting_type type;
    int64_t initial;  /* a number's default; a text's is empty */
    int64_t min, max; /* an integer's default outside these means unset; a size's is allowed too */
    const char *const *choices;
    const char *const *aliases; /* more names: alias i means choice i modulo their number */
    bool secret;
    bool shared; /* all ranks must agree */
    const char *meaning;
};

extern const struct setting setting_table[];
extern const size_t setting_count;

/* In any letter case; NULL if there is none. */
const struct setting *setting_find(const char *variable);
/* The setting that an unknown name may be a typo for, or NULL. */
const struct setting *setting_suggest(const char *variable);

/* Blank text gives the default. The error names the variable, the value and what is allowed. */
vb_status setting_parse(const struct setting *setting, const char *text, struct settings *settings);
/* The same, keeping nothing. */
vb_status setting_check(const struct setting *setting, const char *text);
/* The same for a type that is a number, with no default. The row need not be in the table. */
vb_status setting_parse_number(const struct setting *setting, struct span text, int64_t *number);
/* Writes the value as it could be typed, with sizes in bytes. Unset is empty. */
void setting_format(const struct setting *setting, const struct settings *settings, char *text,
                    size_t capacity);
void setting_describe_allowed(const struct setting *setting, char *text, size_t capacity);
