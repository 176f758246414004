#include "tools/processes.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "config/span.h"
#include "tools/run/keeper.h"

struct short_text process_path(pid_t pid, const char *file)
{
    struct short_text path = {""};
    text_append(path.text, sizeof path.text, "/proc/%d/%s", pid, file);
    return path;
}

void process_read_record(pid_t pid, const char *file, char separator, const char *prefix,
                         char value[SETTING_TEXT_MAX])
{
    value[0] = '\0';
    FILE *stream = fopen(process_path(pid, file).text, "re");
    if (!stream)
        return;
    char *record = NULL;
    for (size_t capacity = 0; !value[0] && getdelim(&record, &capacity, separator, stream) > 0;) {
        if (strncmp(record, prefix, strlen(prefix)) != 0)
            continue;
        struct span rest = span_of(record + strlen(prefix));
        text_append(value, SETTING_TEXT_MAX, "%.*s", rest.length, rest.start);
    }
    free(record);
    fclose(stream);
}

static bool descends_from(pid_t pid, pid_t ancestor)
{
    while (pid > 0 && pid != ancestor) {
        char parent[SETTING_TEXT_MAX];
        process_read_record(pid, "status", '\n', "PPid:", parent);
        pid = (pid_t)strtol(parent, NULL, 10);
    }
    return pid == ancestor;
}

static bool is_keeper(pid_t pid)
{
    char name[SETTING_TEXT_MAX];
    process_read_record(pid, "comm", '\n', "", name);
    return !strcmp(name, KEEPER_NAME);
}

static bool is_wanted(const struct descriptor_search *search, pid_t pid)
{
    struct stat folder;
    return pid > 0 && stat(process_path(pid, "").text, &folder) == 0 &&
           (search->of_any_user || folder.st_uid == geteuid()) &&
           (!search->ancestor || descends_from(pid, search->ancestor)) && !is_keeper(pid);
}

static void search_process(const struct descriptor_search *search, pid_t pid)
{
    DIR *descriptors = opendir(process_path(pid, "fd").text);
    if (!descriptors)
        return;
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        struct short_text path = process_path(pid, "fd/");
        text_append(path.text, sizeof path.text, "%s", entry->d_name);
        if (entry->d_name[0] != '.')
            search->found(search->context, pid, path.text);
    }
    closedir(descriptors);
}

vb_status processes_search(const struct descriptor_search *search)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return FAIL(VB_ERR_SYSTEM, "cannot list /proc: %m");
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (is_wanted(search, pid))
            search_process(search, pid);
    }
    closedir(processes);
    return VB_OK;
}
