/* Loads a message from a literal, and then the settings as `verbena config` sees them. */
#pragma once

#include "tests/config/environment.h"

#define SAMPLES "tests/config/samples/"

struct literal {
    vb_config_message message;
    vb_encoding encoding;
    const char *data;
    size_t bytes;
};

#define LITERAL(message, encoding, text)                                                           \
    ((struct literal){VB_CONFIG_##message, VB_ENCODING_##encoding, text, sizeof(text) - 1})

/* Fails the test unless the message is accepted. The caller destroys the config. */
vb_config *literal_config(struct literal literal);
/* "NAME=value NAME=value" for all that is off its default, without VERBENA_, in table order. */
void expect_settings(const vb_config *config, const char *expected);
void literal_expect(struct literal literal, const char *expected);
void literal_expect_refusal(struct literal literal, const char *words);

#define GIVES(message, encoding, text, expected)                                                   \
    literal_expect(LITERAL(message, encoding, text), expected)
#define REFUSED(message, encoding, text, words)                                                    \
    literal_expect_refusal(LITERAL(message, encoding, text), words)
