/* How the two ends of a connection show each other that they hold the job's token:
 *
 *     caller                          listener
 *     HELLO, a nonce          ->
 *                             <-      CHALLENGE, a nonce
 *     RESPONSE, a MAC         ->
 *                             <-      WELCOME, a MAC
 *
 * A MAC covers its step and both nonces, so it serves in no other place. The caller goes first:
 * merely calling a listener yields nothing against which to try guesses at the token.
 *
 * This is only the logic. connection.c carries the messages. */
#pragma once

#include "base/util.h"
#include "verbena.h"

#define PROOF_BYTES 32

enum proof_step {
    PROOF_NONE,
    PROOF_HELLO,
    PROOF_CHALLENGE,
    PROOF_RESPONSE,
    PROOF_WELCOME,
    /* A listener's last words. */
    PROOF_WRONG_TOKEN,
    PROOF_TOKEN_NEEDED,
    PROOF_NO_TOKEN_HERE,
    PROOF_CALL_AGAIN, /* it had no room to wait any longer, and has taken no message */
};

struct proof_message {
    uint8_t step;
    uint8_t bytes[PROOF_BYTES];
};

/* A zeroed one has no token. */
struct proof {
    bool has_token;
    enum proof_step awaited; /* PROOF_NONE once messages may pass */
    uint8_t key[PROOF_BYTES];
    uint8_t nonces[2][PROOF_BYTES];
};

/* Derives a key from a token. Each purpose gets an unrelated one. */
vb_status proof_derive_key(const char *token, const char *purpose, uint8_t key[PROOF_BYTES]);

/* Makes a listener's end. With a NULL or empty token there is nothing to prove. */
vb_status proof_prepare(struct proof *proof, const char *token);
/* Turns it into a caller's, and gives the first message. */
struct proof_message proof_start(struct proof *proof);
/* Takes the other end's message. The reply, unless PROOF_NONE, is to be sent even on failure.
 * VB_ERR_MISMATCH means that the ends do not hold the same token. */
vb_status proof_advance(struct proof *proof, const struct proof_message *message,
                        struct proof_message *reply);
