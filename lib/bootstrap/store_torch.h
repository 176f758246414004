/* A blocking client of the protocol of PyTorch's TCPStore, as of PyTorch 2.2. A request is a byte
 * for its kind, and its arguments. Numbers are in the host's order, and bytes follow their 64-bit
 * length. After a failure the connection is closed. A value that is read has a NUL after it. */
#pragma once

#include "bootstrap/store.h"

struct torch_client {
    int fd;
    struct address peer;
    int64_t deadline; /* for prompt answers, which get at least STORE_GRACE */
};

/* Calls each address of the job's endpoint in turn, until one answers or the deadline has come. */
vb_status torch_connect(struct torch_client *client, const struct settings *settings,
                        int64_t deadline);
vb_status torch_set(struct torch_client *client, const char *key, struct blob value);
/* Sets a key that is unset, and gives what it holds then. The caller frees the data. */
vb_status torch_set_default(struct torch_client *client, const char *key, struct blob value,
                            struct blob *held);
vb_status torch_check(struct torch_client *client, const char *key, bool *present);
/* Waits for the key, or gives VB_PENDING at the deadline. The caller frees the data. */
vb_status torch_get(struct torch_client *client, const char *key, int64_t deadline,
                    struct blob *value);
