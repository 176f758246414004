/* Only the bytes on the wire; store_agent.c makes a store of them. */
#include "bootstrap/store_torch.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "bootstrap/addresses.h"

enum query {
    VALIDATE = 0,
    SET = 1,
    COMPARE_SET = 2,
    GET = 3,
    CHECK = 5,
    WAIT = 6,
    CANCEL_WAIT = 12
};
enum { CHECK_READY = 0, WAIT_CANCELLED = 1 };
#define VALIDATION UINT32_C(0x3C85F7CE)
/* The server hangs up on a longer one. */
#define VALUE_MAX (8 * MIB)
/* A silent address gets this long, and the time that has been waited already. */
#define TURN_MIN SECOND
#define TURN_MAX (20 * SECOND)
#define CALL_PAUSE_US 50000

/* The rest of a request or an answer would be taken for the start of the next. */
static vb_status hang_up(struct torch_client *client, vb_status status)
{
    fd_close(&client->fd);
    return status;
}

/* POLLIN or POLLOUT. MSG_MORE holds a request back until its last part. */
static vb_status transfer(struct torch_client *client, short direction, void *data, size_t bytes,
                          int flags)
{
    if (client->fd < 0)
        return FAIL(VB_ERR_PEER, "the connection broke");
    int64_t deadline = MAX(client->deadline, clock_now() + STORE_GRACE);
    for (size_t done = 0; done < bytes;) {
        char *rest = (char *)data + done;
        ssize_t moved = direction == POLLIN
                            ? recv(client->fd, rest, bytes - done, 0)
                            : send(client->fd, rest, bytes - done, MSG_NOSIGNAL | flags);
        if (moved > 0)
            done += moved;
        else if (moved == 0)
            return hang_up(client, FAIL(VB_ERR_PEER, "the connection closed"));
        else if (errno != EAGAIN)
            return hang_up(client, FAIL(VB_ERR_PEER, "%m"));
        else if (!socket_wait(client->fd, direction, deadline))
            return hang_up(client, FAIL(VB_ERR_TIMEOUT, "it does not answer"));
    }
    return VB_OK;
}

static vb_status send_bytes(struct torch_client *client, struct blob bytes, bool last)
{
    uint64_t length = bytes.bytes;
    if (length > VALUE_MAX)
        return hang_up(client, FAIL(VB_ERR_INVALID,
                                    "it takes no value over %s; set VERBENA_RDZV_ENDPOINT to use "
                                    "Verbena's own rendezvous server",
                                    text_bytes(VALUE_MAX).text));
    TRY(transfer(client, POLLOUT, &length, sizeof length, last && !length ? 0 : MSG_MORE));
    return transfer(client, POLLOUT, bytes.data, bytes.bytes, last ? 0 : MSG_MORE);
}

/* Sends a request up to its key, which ends all but those that set. */
static vb_status send_query(struct torch_client *client, uint8_t query, const char *key)
{
    TRY(transfer(client, POLLOUT, &query, 1, MSG_MORE));
    uint64_t keys = 1;
    if (query == CHECK || query == WAIT)
        TRY(transfer(client, POLLOUT, &keys, sizeof keys, MSG_MORE));
    return send_bytes(client, (struct blob){(uint8_t *)key, strlen(key)},
                      query != SET && query != COMPARE_SET);
}

static vb_status receive_bytes(struct torch_client *client, struct blob *value)
{
    uint64_t length = 0;
    TRY(transfer(client, POLLIN, &length, sizeof length, 0));
    if (length > VALUE_MAX)
        return hang_up(client, FAIL(VB_ERR_PEER, "its answer is too long"));
    uint8_t *data = heap_calloc(length + 1, 1);
    vb_status status =
        data ? transfer(client, POLLIN, data, length, 0) : hang_up(client, VB_ERR_NOMEM);
    if (status == VB_OK)
        *value = (struct blob){data, length};
    else
        free(data);
    return status;
}

static vb_status call_peer(struct torch_client *client)
{
    TRY(socket_connect(&client->peer, &client->fd));
    TRY(transfer(client, POLLOUT, &(uint8_t){VALIDATE}, 1, MSG_MORE));
    TRY(transfer(client, POLLOUT, &(uint32_t){VALIDATION}, sizeof(uint32_t), MSG_MORE));
    return torch_check(client, "/verbena", &(bool){false});
}

vb_status torch_connect(struct torch_client *client, const struct settings *settings,
                        int64_t deadline)
{
    struct endpoint agent = {""};
    endpoints_parse_first(settings->endpoints, &agent);
    for (int64_t start = clock_now();; usleep(CALL_PAUSE_US)) {
        struct address found[RESOLVED_MAX];
        for (size_t i = 0, count = addresses_resolve(&agent, found); i < count; i++) {
            int64_t now = clock_now();
            client->peer = found[i];
            client->deadline = MIN(now + MIN(TURN_MIN + now - start, TURN_MAX), deadline);
            if (call_peer(client) == VB_OK) {
                client->deadline = deadline;
                return VB_OK;
            }
        }
        if (clock_now() >= deadline)
            return FAIL(VB_ERR_TIMEOUT,
                        "torchrun's agent never came: found no store at %.300s within %lld ms "
                        "(VERBENA_JOIN_TIMEOUT_MS): %s; check that MASTER_ADDR names its host, and "
                        "that no firewall blocks the port",
                        settings->endpoints, (long long)settings->join_timeout_ms, vb_last_error());
    }
}

vb_status torch_set(struct torch_client *client, const char *key, struct blob value)
{
    TRY(send_query(client, SET, key));
    TRY(send_bytes(client, value, true));
    /* A set has no answer, and the server may drop one whose sender has hung up. */
    bool present;
    return torch_check(client, key, &present);
}

vb_status torch_set_default(struct torch_client *client, const char *key, struct blob value,
                            struct blob *held)
{
    TRY(send_query(client, COMPARE_SET, key));
    TRY(send_bytes(client, (struct blob){0}, false));
    TRY(send_bytes(client, value, true));
    return receive_bytes(client, held);
}

vb_status torch_check(struct torch_client *client, const char *key, bool *present)
{
    uint8_t answer = 0;
    TRY(send_query(client, CHECK, key));
    TRY(transfer(client, POLLIN, &answer, 1, 0));
    *present = answer == CHECK_READY;
    return VB_OK;
}

/* The wait's own answer may come first. */
static vb_status cancel_wait(struct torch_client *client)
{
    uint8_t answer = 0;
    TRY(transfer(client, POLLOUT, &(uint8_t){CANCEL_WAIT}, 1, 0));
    TRY(transfer(client, POLLIN, &answer, 1, 0));
    return answer == WAIT_CANCELLED ? VB_PENDING : transfer(client, POLLIN, &answer, 1, 0);
}

vb_status torch_get(struct torch_client *client, const char *key, int64_t deadline,
                    struct blob *value)
{
    TRY(send_query(client, WAIT, key));
    TRY(socket_wait(client->fd, POLLIN, deadline) ? transfer(client, POLLIN, &(uint8_t){0}, 1, 0)
                                                  : cancel_wait(client));
    TRY(send_query(client, GET, key));
    return receive_bytes(client, value);
}
