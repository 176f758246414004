#include "tools/flag_table.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "tools/command.h"

static const struct flag_row help_row = {'h', "help", NULL, "print this"};

static struct short_text spell(const struct flag_row *row)
{
    struct short_text spelling = {""};
    if (row->code < FLAG_LONG_ONLY)
        text_append(spelling.text, sizeof spelling.text, "-%c, ", row->code);
    text_append(spelling.text, sizeof spelling.text, "--%s", row->name);
    return spelling;
}

static const struct flag_row *row_at(const struct flag_table *table, size_t index)
{
    return index < table->count ? &table->rows[index] : &help_row;
}

static int print_help(const struct flag_table *table, const char *title)
{
    printf("usage: verbena %s [OPTION...]%s%s\n\n%s\n\n", title, table->operand ? " " : "",
           table->operand ? table->operand : "", table->about);
    for (size_t i = 0; i <= table->count; i++) {
        const struct flag_row *row = row_at(table, i);
        struct short_text usage = spell(row);
        text_append(usage.text, sizeof usage.text, " %s", row->value ? row->value : "");
        if (row->help)
            printf("  %-26s%s\n", usage.text, row->help);
    }
    return EXIT_SUCCESS;
}

static void describe_to_getopt(const struct flag_table *table, struct option *longs, char *shorts,
                               size_t capacity)
{
    text_copy(shorts, capacity, ":");
    for (size_t i = 0; i <= table->count; i++) {
        const struct flag_row *row = row_at(table, i);
        int colons = !row->help ? optional_argument : row->value ? required_argument : no_argument;
        longs[i] = (struct option){row->name, colons, NULL, row->code};
        if (row->code < FLAG_LONG_ONLY)
            text_append(shorts, capacity, "%c%.*s", row->code, colons, "::");
    }
    longs[table->count + 1] = (struct option){0};
}

static bool stop(int *exit_status, int value)
{
    *exit_status = value;
    return false;
}

bool flag_table_parse(const struct flag_table *table, int argc, char **argv, void *options,
                      const char **operand, int *exit_status)
{
    struct option longs[table->count + 2];
    char shorts[3 * table->count + 3];
    describe_to_getopt(table, longs, shorts, sizeof shorts);
    optind = 0;
    for (int code; (code = getopt_long(argc, argv, shorts, longs, NULL)) != -1;) {
        if (code == '?' || code == ':')
            return stop(exit_status, command_bad_option(code, argv));
        if (code == help_row.code)
            return stop(exit_status, print_help(table, argv[0]));
        const struct flag_row *row = table->rows;
        while (row->code != code)
            row++;
        if (code == 'n' && optarg && strcmp(optarg, "p") == 0)
            return stop(exit_status,
                        command_misuse(argv[0], "the number of ranks is --np, with two dashes"));
        if (table->apply(options, row, optarg) != VB_OK)
            return stop(exit_status,
                        command_misuse(argv[0], "%s: %s", spell(row).text, vb_last_error()));
    }
    if (table->operand && optind < argc)
        *operand = argv[optind++];
    if (optind < argc)
        return stop(exit_status, command_misuse(argv[0], "\"%s\" is not an option", argv[optind]));
    return true;
}
