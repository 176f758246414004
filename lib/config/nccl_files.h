/* NCCL's variables, found where NCCL looks: in the environment, then in NCCL_CONF_FILE or else
 * ~/.nccl.conf, and then in /etc/nccl.conf. */
#pragma once

#include "config/resolved.h"
#include "config/span.h"

#define NCCL_FILE_COUNT 2

struct nccl_files {
    struct {
        char path[SETTING_TEXT_MAX];
        char *text; /* NULL if it cannot be read */
    } files[NCCL_FILE_COUNT];
    struct line_text problem; /* why NCCL_CONF_FILE cannot be read, or empty */
};

/* It starts zeroed. */
void nccl_files_read(struct nccl_files *files);
void nccl_files_free(struct nccl_files *files);
/* Empty if it is not set. *path is the file that gave it, or NULL for the environment. */
struct span nccl_lookup(const struct nccl_files *files, const char *variable, const char **path);
