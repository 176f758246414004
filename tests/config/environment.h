/* Loads settings from an environment that holds exactly the given "NAME=value" strings. */
#pragma once

#include <criterion/criterion.h>

#include "config/settings.h"

#define ENVIRONMENT(...) ((const char *const[]){__VA_ARGS__, NULL})

void environment_replace(const char *const *entries);
/* Fails the test unless the load succeeds. */
struct settings environment_load(const char *const *entries);
/* Fails the test unless the load is refused with a message that holds the words. */
void environment_expect_refusal(const char *words, const char *const *entries);

#define LOAD(...) environment_load(ENVIRONMENT(__VA_ARGS__))
#define EXPECT_REFUSAL(words, ...) environment_expect_refusal(words, ENVIRONMENT(__VA_ARGS__))

/* What was written to the redirected stderr, without the host's name that must start each line. */
const char *logged_text(void);
