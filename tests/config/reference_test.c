/* The reference page follows the table of settings. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "config/table.h"

/* Tests run from the top of the source tree. */
#define SETTINGS_PAGE "docs/settings.md"

static void write_table(char *table, size_t capacity)
{
    text_copy(table, capacity,
              "\n\n| variable | default | values | meaning |\n| --- | --- | --- | --- |\n");
    for (const struct setting *row = setting_table; row < setting_table + setting_count; row++) {
        struct settings settings;
        char initial[64], allowed[256];
        cr_assert_eq(setting_parse(row, "", &settings), VB_OK);
        setting_format(row, &settings, initial, sizeof initial);
        setting_describe_allowed(row, allowed, sizeof allowed);
        text_append(table, capacity, "| `%s` | %s | %s | %s%s |\n", row->variable,
                    initial[0] ? initial : "unset", allowed, row->meaning,
                    row->shared ? " **All ranks must agree.**" : "");
    }
    text_append(table, capacity, "\n");
}

Test(reference, the_page_has_exactly_the_table)
{
    static char page[64 * KIB], table[32 * KIB];
    FILE *file = fopen(SETTINGS_PAGE, "r");
    cr_assert(file, "cannot open %s", SETTINGS_PAGE);
    cr_assert_gt(fread(page, 1, sizeof page - 1, file), 0);
    fclose(file);
    write_table(table, sizeof table);
    if (!strstr(page, table)) {
        fputs(table, stderr); /* whole: Criterion cuts long messages */
        cr_assert_fail("%s needs the table above", SETTINGS_PAGE);
    }
}
