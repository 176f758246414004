/* What a listener lets through, with both ends on one loop. */
#include <criterion/criterion.h>
#include <poll.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/listener.h"
#include "proto/rendezvous.pb-c.h"

TestSuite(access, .timeout = 120);

#define TOKEN "open sesame"
#define PROOF_FRAME_BYTES (8 + sizeof(struct proof_message))
#define RUN_UNTIL(condition)                                                                       \
    while (!(condition))                                                                           \
    loop_run(&loop, clock_after_ms(10), NULL)

struct end {
    struct connection *connection;
    int messages;
    bool broken, denied;
    char text[ERROR_TEXT_MAX]; /* the last message or error */
};

static struct loop loop;
static struct listener listener;
static struct address address;
static struct end caller, callee;

static void on_message(struct connection *connection, const void *message)
{
    struct end *end = connection->owner;
    end->messages++;
    text_copy(end->text, sizeof end->text, ((const Verbena__Presence *)message)->job_name);
}

static void on_broken(struct connection *connection)
{
    struct end *end = connection->owner;
    end->broken = true;
    end->denied = connection->denied;
    text_copy(end->text, sizeof end->text, vb_last_error());
    connection_close(&end->connection);
}

static const struct connection_handler handler = {&verbena__presence__descriptor, KIB, on_message,
                                                  on_broken};

static void on_hello(void *owner, struct connection *connection, const void *message)
{
    callee.connection = connection;
    connection->handler = &handler;
    connection->owner = &callee;
    on_message(connection, message);
}

static void listen_at(struct address where, const char *token)
{
    cr_assert_eq(loop_open(&loop), VB_OK);
    cr_assert_eq(listener_open(&listener, &loop, &where, token, SERVICE_ENDPOINT,
                               handler.descriptor, on_hello, NULL),
                 VB_OK);
    address = socket_own_address(listener.watch.fd);
}

static void listen_on_loopback(const char *token)
{
    cr_assert_eq(address_parse("127.0.0.1", 0, &address), VB_OK);
    listen_at(address, token);
}

static void say(struct end *end, const char *text)
{
    Verbena__Presence hello = VERBENA__PRESENCE__INIT;
    hello.job_name = (char *)text;
    connection_send(end->connection, &hello.base);
}

static void call(const char *token)
{
    connection_close(&caller.connection);
    connection_close(&callee.connection);
    caller = callee = (struct end){0};
    cr_assert_eq(connection_call(&loop, &address, token, SERVICE_ENDPOINT, &handler, &caller,
                                 &caller.connection),
                 VB_OK);
    say(&caller, "first");
}

static int call_raw(void)
{
    int fd;
    cr_assert_eq(socket_connect(&address, &fd), VB_OK);
    cr_assert(socket_wait(fd, POLLOUT, NEVER));
    return fd;
}

static void write_note(int fd, struct proof_message message)
{
    uint8_t frame[PROOF_FRAME_BYTES] = {'V', 'B', 'P', 1, 0, 0, 0, sizeof message};
    memcpy(frame + 8, &message, sizeof message);
    cr_assert_eq(send(fd, frame, sizeof frame, MSG_NOSIGNAL), (ssize_t)sizeof frame);
}

static struct proof_message read_proof(int fd)
{
    uint8_t frame[PROOF_FRAME_BYTES];
    RUN_UNTIL(socket_wait(fd, POLLIN, 0));
    cr_assert_eq(recv(fd, frame, sizeof frame, 0), (ssize_t)sizeof frame);
    struct proof_message message;
    memcpy(&message, frame + 8, sizeof message);
    return message;
}

static size_t count_pending(void)
{
    size_t count = 0;
    list_for_each (pending, &listener.pending, struct connection, node)
        count++;
    return count;
}

Test(access, messages_wait_for_the_proof_and_keep_their_order)
{
    listen_on_loopback(TOKEN);
    call(TOKEN);
    connection_send(caller.connection, NULL);
    say(&caller, "second");
    cr_expect(!connection_flushed(caller.connection));
    RUN_UNTIL(callee.messages == 2);
    cr_expect_str_eq(callee.text, "second");
    cr_expect(connection_flushed(caller.connection));

    cr_expect_eq(caller.connection->heard, caller.connection->opened);
    connection_send(callee.connection, NULL);
    RUN_UNTIL(caller.connection->heard > caller.connection->opened);
    cr_expect_eq(caller.messages, 0);
}

Test(access, a_detached_socket_goes_on_from_the_last_message)
{
    listen_on_loopback(TOKEN);
    call(TOKEN);
    RUN_UNTIL(callee.messages);
    say(&callee, "answer");
    int there = connection_detach(&callee.connection);
    cr_assert_eq(send(there, "raw", 4, 0), 4);
    RUN_UNTIL(caller.messages);
    int here = connection_detach(&caller.connection);
    char rest[16];
    cr_assert(socket_wait(here, POLLIN, NEVER));
    cr_expect_eq(recv(here, rest, sizeof rest, 0), 4);
    cr_expect_str_eq(rest, "raw");
    cr_expect_eq(recv(there, rest, sizeof rest, 0), -1);
}

static void expect_denial(const char *token, const char *words)
{
    call(token);
    RUN_UNTIL(caller.broken);
    cr_expect(caller.denied && strstr(caller.text, words), "%s", caller.text);
    cr_expect_null(strstr(caller.text, "sesame"));
    cr_expect_eq(callee.messages, 0);
}

Test(access, a_wrong_or_missing_token_is_denied)
{
    listen_on_loopback(TOKEN);
    expect_denial(TOKEN "!", "has a different VERBENA_TOKEN");
    expect_denial("", "VERBENA_TOKEN is set at the other end, but not here");
    call(TOKEN);
    RUN_UNTIL(callee.messages);
}

Test(access, a_token_that_the_listener_lacks_is_denied)
{
    listen_on_loopback("");
    expect_denial(TOKEN, "VERBENA_TOKEN is set here, but not at the other end");
}

Test(access, an_overheard_response_does_not_serve_again)
{
    listen_on_loopback(TOKEN);
    struct proof proof;
    cr_assert_eq(proof_prepare(&proof, TOKEN, SERVICE_ENDPOINT), VB_OK);
    struct proof_message hello = proof_start(&proof), response;
    int honest = call_raw(), copier = call_raw();
    write_note(honest, hello);
    struct proof_message challenge = read_proof(honest);
    cr_assert_eq(proof_advance(&proof, &challenge, &response), VB_OK);
    write_note(honest, response);
    cr_expect_eq(read_proof(honest).step, PROOF_WELCOME);

    write_note(copier, hello);
    read_proof(copier);
    write_note(copier, response);
    cr_expect_eq(read_proof(copier).step, PROOF_WRONG_TOKEN);
}

Test(access, a_listener_that_echoes_the_response_gets_no_message)
{
    listen_on_loopback("");
    loop_remove(&loop, &listener.watch);
    call(TOKEN);
    cr_assert(socket_wait(listener.watch.fd, POLLIN, NEVER));
    int impostor = socket_accept(listener.watch.fd);
    read_proof(impostor);
    write_note(impostor, (struct proof_message){PROOF_CHALLENGE});
    struct proof_message echo = read_proof(impostor);
    echo.step = PROOF_WELCOME;
    write_note(impostor, echo);
    RUN_UNTIL(caller.broken);
    cr_expect(caller.denied);
    cr_assert(socket_wait(impostor, POLLIN, NEVER));
    cr_expect_eq(recv(impostor, &echo, 1, 0), 0);
}

/* ---- A mock with no token, which listens at a free endpoint and passes the handshake on ---- */

struct relay {
    int to_caller, to_listener;
};

static struct relay put_relay_between(void)
{
    struct address real = address;
    int mock;
    address_set_port(&address, 0);
    cr_assert_eq(socket_listen(&address, &mock), VB_OK);
    address = socket_own_address(mock);
    call(TOKEN);
    address = real;
    cr_assert(socket_wait(mock, POLLIN, NEVER));
    return (struct relay){socket_accept(mock), call_raw()};
}

/* Gives the size of the caller's first message, which the mock holds back. */
static size_t relay_proof(struct relay relay, uint8_t first[KIB])
{
    for (int round = 0; round < 2; round++) {
        write_note(relay.to_listener, read_proof(relay.to_caller));
        write_note(relay.to_caller, read_proof(relay.to_listener));
    }
    RUN_UNTIL(socket_wait(relay.to_caller, POLLIN, 0));
    return recv(relay.to_caller, first, KIB, 0);
}

Test(access, a_handshake_that_is_passed_on_to_another_service_is_refused)
{
    listen_on_loopback(TOKEN);
    listener.proof.service = SERVICE_CONTROL;
    struct relay relay = put_relay_between();
    struct proof_message hello = read_proof(relay.to_caller);
    write_note(relay.to_listener, hello);
    write_note(relay.to_caller, read_proof(relay.to_listener));
    RUN_UNTIL(caller.broken);
    cr_expect(!caller.denied && strstr(caller.text, "another kind"), "%s", caller.text);

    relay = put_relay_between();
    hello = read_proof(relay.to_caller);
    hello.bytes[0] = SERVICE_CONTROL;
    write_note(relay.to_listener, hello);
    write_note(relay.to_caller, read_proof(relay.to_listener));
    write_note(relay.to_listener, read_proof(relay.to_caller));
    cr_expect_eq(read_proof(relay.to_listener).step, PROOF_WRONG_TOKEN);
}

Test(access, one_who_passes_the_handshake_on_can_send_no_message_of_its_own)
{
    uint8_t frame[KIB];
    listen_on_loopback(TOKEN);
    struct relay relay = put_relay_between();
    size_t bytes = relay_proof(relay, frame);
    frame[bytes - PROOF_TAG_BYTES - 1]++;
    cr_assert_eq(send(relay.to_listener, frame, bytes, 0), (ssize_t)bytes);
    RUN_UNTIL(!count_pending());
    cr_expect_eq(callee.messages, 0);
}

/* Passing on all as it is does no more than a forwarded port, and must work. */
Test(access, one_who_passes_a_message_on_can_neither_repeat_nor_return_it)
{
    uint8_t frame[KIB];
    listen_on_loopback(TOKEN);
    struct relay relay = put_relay_between();
    size_t bytes = relay_proof(relay, frame);
    for (int copies = 0; copies < 2; copies++)
        cr_assert_eq(send(relay.to_listener, frame, bytes, 0), (ssize_t)bytes);
    cr_assert_eq(send(relay.to_caller, frame, bytes, 0), (ssize_t)bytes);
    RUN_UNTIL(callee.broken && caller.broken);
    cr_expect(callee.messages == 1 && caller.messages == 0);
    cr_expect(strstr(callee.text, "did not come from") && strstr(caller.text, "did not come from"));
}

Test(access, a_message_of_the_proof_is_refused_once_the_proof_has_ended)
{
    uint8_t frame[KIB];
    listen_on_loopback(TOKEN);
    struct relay relay = put_relay_between();
    size_t bytes = relay_proof(relay, frame);
    cr_assert_eq(send(relay.to_listener, frame, bytes, 0), (ssize_t)bytes);
    write_note(relay.to_listener, (struct proof_message){PROOF_TOKEN_NEEDED});
    write_note(relay.to_caller, (struct proof_message){PROOF_WRONG_TOKEN});
    RUN_UNTIL(callee.broken && caller.broken);
    cr_expect(!callee.denied && strstr(callee.text, "had ended"), "%s", callee.text);
    cr_expect(!caller.denied && strstr(caller.text, "had ended"), "%s", caller.text);
}

/* ---- Crowds ---- */

Test(access, a_caller_that_a_crowd_pushes_out_calls_again)
{
    listen_on_loopback(TOKEN);
    listener.pending_max = 4;
    call(TOKEN);
    loop_remove(&loop, &caller.connection->watch); /* as if it were slow */
    for (int i = 0; i < 20; i++)
        call_raw();
    RUN_UNTIL(!socket_wait(listener.watch.fd, POLLIN, 0));
    cr_expect_eq(count_pending(), 4);
    cr_assert_eq(loop_add(&loop, &caller.connection->watch, EPOLLIN | EPOLLOUT), VB_OK);
    RUN_UNTIL(callee.messages || caller.broken);
    cr_expect_str_eq(callee.text, "first", "%s", caller.text);
}

/* The listener has hung up before the caller's first word, so its second send fails. */
Test(access, so_does_one_with_no_token_and_each_message_comes_once)
{
    listen_on_loopback("");
    listener.pending_max = 4;
    cr_assert_eq(connection_call(&loop, &address, "", SERVICE_ENDPOINT, &handler, &caller,
                                 &caller.connection),
                 VB_OK);
    loop_remove(&loop, &caller.connection->watch);
    for (int i = 0; i < 20; i++)
        call_raw();
    RUN_UNTIL(!socket_wait(listener.watch.fd, POLLIN, 0));
    say(&caller, "first");
    say(&caller, "second");
    say(&caller, "third");
    cr_assert_eq(loop_add(&loop, &caller.connection->watch, EPOLLIN), VB_OK);
    RUN_UNTIL(callee.messages || caller.broken);
    cr_assert_not(caller.broken, "%s", caller.text);
    say(&callee, "answer");
    RUN_UNTIL(caller.messages);
    say(&caller, "last");
    RUN_UNTIL(strcmp(callee.text, "last") == 0);
    cr_expect_eq(callee.messages, 4);
    cr_expect_eq(caller.connection->outbox_used, 0);
}

Test(access, heartbeats_do_not_extend_the_time_for_a_hello)
{
    listen_on_loopback("");
    listener.patience = 50 * MILLISECOND;
    int silent = call_raw(), lively = call_raw();
    RUN_UNTIL(send(lively, "VBN\1\0\0\0\0", 8, MSG_NOSIGNAL) < 0);
    RUN_UNTIL(socket_wait(silent, POLLIN, 0));
    cr_expect_eq(count_pending(), 0);
}

/* Hangs, and so fails, unless the listener hangs up. */
static int call_as_another_user(void)
{
    int fd, raw = socket(AF_UNIX, SOCK_STREAM, 0);
    char byte;
    return setuid(65534) || socket_connect(&address, &fd) != VB_ERR_PEER ||
           !strstr(vb_last_error(), "another user listens") ||
           connect(raw, &address.any, address.length) || recv(raw, &byte, 1, 0) != 0;
}

Test(access, both_ends_of_a_unix_socket_check_the_user)
{
    if (geteuid())
        cr_skip_test("only root can be two users");
    struct short_text name = {""};
    text_append(name.text, sizeof name.text, "verbena-test-%d-%jd", getpid(), clock_now());
    listen_at(address_abstract(name.text), "");
    listener.patience = 3600 * SECOND;
    pid_t child = fork();
    if (!child)
        _exit(call_as_another_user());
    int status;
    RUN_UNTIL(waitpid(child, &status, WNOHANG));
    cr_expect_eq(status, 0);
    call("");
    RUN_UNTIL(callee.messages);
}
