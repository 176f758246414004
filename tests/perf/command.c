#include "tests/perf/command.h"

#include <stdarg.h>
#include <stdio.h>

struct shell *run_script(int status, const char *format, ...)
{
    static struct shell shell;
    char script[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(script, sizeof script, format, arguments);
    va_end(arguments);
    shell_run(&shell, script, status);
    return &shell;
}

json_t *output_as_json(const struct shell *shell)
{
    json_error_t error;
    json_t *document = json_loads(shell->output, 0, &error);
    cr_assert_not_null(document, "%s in:\n%s", error.text, shell->output);
    return document;
}

double number_at(const json_t *object, const char *key)
{
    cr_assert(json_is_number(json_object_get(object, key)), "%s is not a number", key);
    return json_number_value(json_object_get(object, key));
}
