#include "base/proof.h"

#include <sodium.h>
#include <string.h>

#include "base/error.h"

#define FIX "; give all ranks of a job the same"

_Static_assert(PROOF_BYTES == crypto_auth_BYTES, "a message holds a MAC");
_Static_assert(PROOF_BYTES == crypto_auth_KEYBYTES, "and a derived key makes one");

vb_status proof_derive_key(const char *token, const char *purpose, uint8_t key[PROOF_BYTES])
{
    if (sodium_init() < 0)
        return FAIL(VB_ERR_SYSTEM, "cannot initialize libsodium");
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, PROOF_BYTES);
    crypto_generichash_update(&state, (const uint8_t *)purpose, strlen(purpose) + 1);
    crypto_generichash_update(&state, (const uint8_t *)token, strlen(token));
    crypto_generichash_final(&state, key, PROOF_BYTES);
    return VB_OK;
}

static struct proof_message draw_nonce(struct proof *proof, enum proof_step step)
{
    struct proof_message message = {.step = step};
    randombytes_buf(message.bytes, PROOF_BYTES);
    memcpy(proof->nonces[step == PROOF_CHALLENGE], message.bytes, PROOF_BYTES);
    return message;
}

static struct proof_message sign(const struct proof *proof, enum proof_step step)
{
    uint8_t text[1 + sizeof proof->nonces] = {step};
    memcpy(text + 1, proof->nonces, sizeof proof->nonces);
    struct proof_message message = {.step = step};
    crypto_auth(message.bytes, text, sizeof text, proof->key);
    return message;
}

static bool is_genuine(const struct proof *proof, const struct proof_message *message)
{
    return crypto_verify_32(sign(proof, message->step).bytes, message->bytes) == 0;
}

static vb_status refuse_token(void)
{
    return FAIL(VB_ERR_MISMATCH, "the other end has a different VERBENA_TOKEN" FIX);
}

static vb_status take_unexpected(const struct proof *proof, enum proof_step step,
                                 struct proof_message *reply)
{
    if (step == PROOF_WRONG_TOKEN)
        return refuse_token();
    if (step == PROOF_NO_TOKEN_HERE)
        return FAIL(VB_ERR_MISMATCH, "VERBENA_TOKEN is set here, but not at the other end" FIX);
    if (step == PROOF_HELLO && !proof->has_token)
        reply->step = PROOF_NO_TOKEN_HERE;
    else if (step != PROOF_TOKEN_NEEDED)
        return FAIL(VB_ERR_PEER, "the other end spoke out of turn");
    return FAIL(VB_ERR_MISMATCH, "VERBENA_TOKEN is set at the other end, but not here" FIX);
}

vb_status proof_prepare(struct proof *proof, const char *token)
{
    *proof = (struct proof){0};
    if (!token || !token[0])
        return VB_OK;
    proof->has_token = true;
    proof->awaited = PROOF_HELLO;
    return proof_derive_key(token, "connection", proof->key);
}

struct proof_message proof_start(struct proof *proof)
{
    proof->awaited = PROOF_CHALLENGE;
    return draw_nonce(proof, PROOF_HELLO);
}

vb_status proof_advance(struct proof *proof, const struct proof_message *message,
                        struct proof_message *reply)
{
    *reply = (struct proof_message){PROOF_NONE};
    switch (message->step == proof->awaited ? message->step : PROOF_NONE) {
    case PROOF_HELLO:
        memcpy(proof->nonces[0], message->bytes, PROOF_BYTES);
        *reply = draw_nonce(proof, PROOF_CHALLENGE);
        proof->awaited = PROOF_RESPONSE;
        return VB_OK;
    case PROOF_CHALLENGE:
        memcpy(proof->nonces[1], message->bytes, PROOF_BYTES);
        *reply = sign(proof, PROOF_RESPONSE);
        proof->awaited = PROOF_WELCOME;
        return VB_OK;
    case PROOF_RESPONSE:
        if (!is_genuine(proof, message)) {
            reply->step = PROOF_WRONG_TOKEN;
            return refuse_token();
        }
        *reply = sign(proof, PROOF_WELCOME);
        proof->awaited = PROOF_NONE;
        return VB_OK;
    case PROOF_WELCOME:
        if (!is_genuine(proof, message))
            return refuse_token();
        proof->awaited = PROOF_NONE;
        return VB_OK;
    default:
        return take_unexpected(proof, message->step, reply);
    }
}
