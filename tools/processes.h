/* This host's processes, as /proc shows them. Ranks are found by the memfds that they hold open. */
#pragma once

#include <sys/types.h>

#include "base/text.h"
#include "config/resolved.h"

struct short_text process_path(pid_t pid, const char *file);
/* What follows the prefix in the file's first record that has it, or else "". */
void process_read_record(pid_t pid, const char *file, char separator, const char *prefix,
                         char value[SETTING_TEXT_MAX]);

struct descriptor_search {
    pid_t ancestor;   /* only this process and its descendants; 0: all */
    bool of_any_user; /* as far as this one may look at them */
    /* The path leads to the descriptor. */
    void (*found)(void *context, pid_t pid, const char *path);
    void *context;
};

/* Goes through all descriptors of those processes, but for a launcher's keeper. */
vb_status processes_search(const struct descriptor_search *search);
