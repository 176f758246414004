#include "config/nccl_files.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "config/file.h"

static vb_status read_file(struct nccl_files *files, int index)
{
    size_t bytes;
    return file_read(files->files[index].path, "NCCL's file of variables", MIB,
                     &files->files[index].text, &bytes);
}

void nccl_files_read(struct nccl_files *files)
{
    struct span named = span_of_variable("NCCL_CONF_FILE"), home = span_of_variable("HOME");
    if (named.length)
        text_append(files->files[0].path, SETTING_TEXT_MAX, "%.*s", named.length, named.start);
    else
        text_append(files->files[0].path, SETTING_TEXT_MAX, "%.*s/.nccl.conf", home.length,
                    home.start);
    text_copy(files->files[1].path, SETTING_TEXT_MAX, "/etc/nccl.conf");

    if (named.length && read_file(files, 0) != VB_OK)
        files->problem = span_show(span_of(vb_last_error()));
    for (int i = named.length ? 1 : 0; i < NCCL_FILE_COUNT; i++)
        if (access(files->files[i].path, R_OK) == 0)
            read_file(files, i);
}

void nccl_files_free(struct nccl_files *files)
{
    for (int i = 0; i < NCCL_FILE_COUNT; i++)
        free(files->files[i].text);
}

/* Lines are NAME=value, and the first of a name counts. A comment's name matches nothing. */
static bool find_line(const char *text, const char *variable, struct span *value)
{
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    struct span name;
    for (struct span lines = span_of(text), line; span_next_part(&lines, '\n', &line);)
        if (span_split(line, '=', &name, value) && span_equals(name, variable))
            return true;
    return false;
}

struct span nccl_lookup(const struct nccl_files *files, const char *variable, const char **path)
{
    struct span value;
    bool may_be_in_file = !getenv(variable) && strstr(variable, "NCCL_") == variable;
    for (int i = 0; may_be_in_file && i < NCCL_FILE_COUNT; i++) {
        *path = files->files[i].path;
        if (files->files[i].text && find_line(files->files[i].text, variable, &value))
            return value;
    }
    *path = NULL;
    return span_of_variable(variable);
}
