#include "tests/config/environment.h"

#include <criterion/redirect.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

void environment_replace(const char *const *entries)
{
    clearenv();
    for (; *entries; entries++)
        putenv((char *)*entries);
}

struct settings environment_load(const char *const *entries)
{
    environment_replace(entries);
    struct settings settings;
    cr_assert_eq(settings_load(NULL, &settings), VB_OK, "%s", vb_last_error());
    return settings;
}

void environment_expect_refusal(const char *words, const char *const *entries)
{
    environment_replace(entries);
    struct settings settings = {.rank = 77};
    cr_assert_eq(settings_load(NULL, &settings), VB_ERR_INVALID, "%s passed", entries[0]);
    cr_expect(strstr(vb_last_error(), words), "\"%s\" lacks \"%s\"", vb_last_error(), words);
    cr_expect_eq(settings.rank, 77);
}

const char *logged_text(void)
{
    static char text[16 * KIB];
    char host[128] = "", line[4 * KIB];
    gethostname(host, sizeof host - 1);
    text_append(host, sizeof host, " ");
    fclose(stderr);
    while (fgets(line, sizeof line, cr_get_redirected_stderr())) {
        cr_assert_eq(strncmp(line, host, strlen(host)), 0, "%s", line);
        text_append(text, sizeof text, "%s", line + strlen(host));
    }
    return text;
}
