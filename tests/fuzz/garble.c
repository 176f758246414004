#include "tests/fuzz/garble.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "base/proof.h"
#include "tests/support/check.h"

#define DEPTH_MAX 5

static uint64_t state;

static struct fact {
    const char *field, *text;
    uint64_t value;
} facts[256];
static size_t fact_count;

static long read_variable(const char *name)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 1;
}

void garble_seed(int rank)
{
    state = hash_mix(hash_mix(0, read_variable("FUZZ_SEED")), rank);
}

int garble_scale(void)
{
    return (int)read_variable("FUZZ_SCALE");
}

static uint64_t draw(void)
{
    state++;
    return hash_mix(hash_mix(0, state), state);
}

size_t garble_below(size_t bound)
{
    return draw() % bound;
}

static void learn(struct fact fact)
{
    CHECK(fact_count < COUNT_OF(facts));
    facts[fact_count++] = fact;
}

void garble_learn(const char *field, uint64_t value)
{
    learn((struct fact){field, NULL, value});
}

void garble_learn_text(const char *field, const char *text)
{
    learn((struct fact){field, text});
}

void garble_forget(void)
{
    fact_count = 0;
}

/* ---- Values ---- */

static const struct fact *recall(const ProtobufCFieldDescriptor *field)
{
    const struct fact *chosen = NULL;
    for (size_t i = 0, seen = 0; i < fact_count; i++)
        if (strcmp(facts[i].field, field->name) == 0 && garble_below(++seen) == 0)
            chosen = &facts[i];
    return garble_below(8) ? chosen : NULL;
}

static uint64_t draw_number(const ProtobufCFieldDescriptor *field)
{
    static const uint64_t edges[] = {-1,        -2,        INT32_MIN, INT32_MAX, UINT32_MAX,
                                     INT64_MAX, INT64_MIN, 65535,     65536};
    const struct fact *fact = recall(field);
    if (fact)
        return fact->value;
    if (strstr(field->name, "port") || strstr(field->name, "pid"))
        return garble_below(2) ? 0 : (uint64_t)INT32_MIN;
    size_t kind = garble_below(8);
    return kind < 5 ? garble_below(5) : kind < 7 ? edges[garble_below(COUNT_OF(edges))] : draw();
}

static const char *draw_text(const ProtobufCFieldDescriptor *field)
{
    static char endless[3 * KIB];
    static const char *const texts[] = {
        "", "x", "%s%s%n", "\xff\xfe\n\033[2J", "A=1\nB=", "=\n\n", "roster", "card/0", endless};
    memset(endless, 'x', sizeof endless - 1);
    const struct fact *fact = recall(field);
    return fact && fact->text ? fact->text : texts[garble_below(COUNT_OF(texts))];
}

/* ---- Protobuf's wire format ---- */

static void put(struct garble *out, const void *data, size_t bytes)
{
    bytes = MIN(bytes, sizeof out->data - out->bytes);
    memcpy(out->data + out->bytes, data, bytes);
    out->bytes += bytes;
}

static void put_noise(struct garble *out, size_t bytes)
{
    while (bytes--)
        put(out, &(uint8_t){draw()}, 1);
}

static void put_varint(struct garble *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        put(out, &(uint8_t){value | 0x80}, 1);
    put(out, &(uint8_t){value}, 1);
}

static void put_fields(struct garble *out, const ProtobufCMessageDescriptor *descriptor, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): messages nest */
static void put_contents(struct garble *out, const ProtobufCFieldDescriptor *field, int depth)
{
    static const size_t lengths[] = {0, 1, 8, 64, 128, 1000};
    struct garble inner;
    inner.bytes = 0;
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        put_fields(&inner, field->descriptor, depth + 1);
    } else if (field->type == PROTOBUF_C_TYPE_STRING) {
        const char *text = draw_text(field);
        put(&inner, text, strlen(text));
    } else {
        const struct fact *length = recall(field);
        put_noise(&inner, length ? length->value : lengths[garble_below(COUNT_OF(lengths))]);
    }
    put_varint(out, inner.bytes);
    put(out, inner.data, inner.bytes);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void put_field(struct garble *out, const ProtobufCFieldDescriptor *field, int depth)
{
    uint64_t tag = (uint64_t)field->id << 3, number = draw_number(field);
    switch (field->type) {
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_BYTES:
    case PROTOBUF_C_TYPE_MESSAGE:
        put_varint(out, tag | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
        put_contents(out, field, depth);
        break;
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_SFIXED64:
    case PROTOBUF_C_TYPE_DOUBLE:
        put_varint(out, tag | PROTOBUF_C_WIRE_TYPE_64BIT);
        put(out, &number, 8);
        break;
    case PROTOBUF_C_TYPE_FIXED32:
    case PROTOBUF_C_TYPE_SFIXED32:
    case PROTOBUF_C_TYPE_FLOAT:
        put_varint(out, tag | PROTOBUF_C_WIRE_TYPE_32BIT);
        put(out, &number, 4);
        break;
    default:
        put_varint(out, tag | PROTOBUF_C_WIRE_TYPE_VARINT);
        put_varint(out, number);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void put_fields(struct garble *out, const ProtobufCMessageDescriptor *descriptor, int depth)
{
    const ProtobufCFieldDescriptor *choice = NULL;
    for (size_t i = 0, choices = 0; i < descriptor->n_fields && depth < DEPTH_MAX; i++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[i];
        size_t count =
            field->label == PROTOBUF_C_LABEL_REPEATED ? garble_below(5) : garble_below(6) > 0;
        if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) {
            size_t weight = recall(field) ? 50 : 1;
            choices += weight;
            choice = garble_below(choices) < weight ? field : choice;
            continue;
        }
        while (count--)
            put_field(out, field, depth);
    }
    if (choice && garble_below(16))
        put_field(out, choice, depth);
}

/* ---- Frames ---- */

static void put_header(struct garble *out, const char *magic, uint32_t length)
{
    put(out, magic, 4);
    put(out, &(uint32_t){htonl(length)}, 4);
}

void garble_message(struct garble *out, const ProtobufCMessageDescriptor *descriptor)
{
    struct garble body;
    do {
        body.bytes = 0;
        put_fields(&body, descriptor, 0);
    } while (body.bytes > GARBLE_MAX / 4);
    put_header(out, "VBN\1", body.bytes);
    put(out, body.data, body.bytes);
}

void garble_junk(struct garble *out, const ProtobufCMessageDescriptor *descriptor)
{
    static const uint32_t lengths[] = {64 * KIB, 64 * KIB + 1, MIB, 64 * MIB + 1, UINT32_MAX};
    size_t start = out->bytes, bytes = garble_below(200);
    switch (garble_below(5)) {
    case 0:
        put_noise(out, bytes);
        break;
    case 1:
        put_header(out, "VBN\1", bytes);
        put_noise(out, bytes);
        break;
    case 2:
        put_header(out, "VBN\1", lengths[garble_below(COUNT_OF(lengths))]);
        put_noise(out, bytes);
        break;
    case 3:
        garble_message(out, descriptor);
        out->bytes = start + garble_below(out->bytes - start + 1);
        break;
    default:
        for (size_t i = 0; i <= bytes % 3; i++) {
            /* Mostly the step that the listener awaits. */
            uint8_t step = i ? PROOF_RESPONSE : PROOF_HELLO;
            put_header(out, "VBP\1", sizeof(struct proof_message));
            put(out, &(uint8_t){garble_below(3) ? step : garble_below(PROOF_CALL_AGAIN + 2)}, 1);
            put_noise(out, PROOF_BYTES);
        }
    }
}
