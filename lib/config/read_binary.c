/* Protobuf's wire format: each field is a tag, with its number and wire type, and then a value. */
#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "config/document.h"

enum wire_type { WIRE_VARINT, WIRE_64_BITS, WIRE_BYTES, WIRE_GROUP, WIRE_GROUP_END, WIRE_32_BITS };

struct wire {
    const uint8_t *start; /* of the whole document */
    const uint8_t *next, *end;
};

struct wire_field {
    uint32_t number;
    enum wire_type type;
    uint64_t bits;
    struct wire contents; /* for WIRE_BYTES */
};

static vb_status refuse(const struct wire *wire, const char *fault)
{
    return FAIL(
        VB_ERR_INVALID,
        "it is not binary protobuf: %s, at byte %td; JSON needs the ending .json, and text .pbtxt",
        fault, wire->next - wire->start);
}

static vb_status read_varint(struct wire *wire, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        if (wire->next == wire->end)
            return refuse(wire, "a number is cut short");
        uint8_t byte = *wire->next++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return VB_OK;
    }
    return refuse(wire, "a number is too long");
}

static vb_status read_bytes(struct wire *wire, uint64_t bytes, struct wire *contents)
{
    if (bytes > (uint64_t)(wire->end - wire->next))
        return refuse(wire, "a field is cut short");
    *contents = (struct wire){wire->start, wire->next, wire->next + bytes};
    wire->next += bytes;
    return VB_OK;
}

static vb_status read_wire_field(struct wire *wire, struct wire_field *encoded)
{
    uint64_t tag;
    TRY(read_varint(wire, &tag));
    if (tag >> 3 == 0 || tag > UINT32_MAX || (tag & 7) > WIRE_32_BITS)
        return refuse(wire, "no field can start this way");
    *encoded = (struct wire_field){.number = tag >> 3, .type = tag & 7};
    if (encoded->type == WIRE_VARINT || encoded->type == WIRE_BYTES)
        TRY(read_varint(wire, &encoded->bits));
    if (encoded->type == WIRE_BYTES)
        return read_bytes(wire, encoded->bits, &encoded->contents);
    if (encoded->type == WIRE_32_BITS || encoded->type == WIRE_64_BITS) {
        size_t bytes = encoded->type == WIRE_32_BITS ? 4 : 8;
        TRY(read_bytes(wire, bytes, &encoded->contents));
        memcpy(&encoded->bits, encoded->contents.next, bytes);
        encoded->bits = le64toh(encoded->bits);
    }
    return VB_OK;
}

/* Groups are proto2's way to nest, and may stand in any unknown field. */
static vb_status skip_group(struct wire *wire, struct wire_field encoded, int depth)
{
    uint32_t open[DOCUMENT_DEPTH_MAX];
    for (int count = 0;;) {
        if (encoded.type == WIRE_GROUP) {
            TRY(document_check_depth(depth + count + 1));
            open[count++] = encoded.number;
        } else if (encoded.type == WIRE_GROUP_END && (!count || open[--count] != encoded.number)) {
            return refuse(wire, "a group ends that did not start");
        }
        if (!count)
            return VB_OK;
        TRY(read_wire_field(wire, &encoded));
    }
}

static enum wire_type wire_type_of(const ProtobufCFieldDescriptor *field)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_MESSAGE:
        return WIRE_BYTES;
    case PROTOBUF_C_TYPE_FLOAT:
        return WIRE_32_BITS;
    case PROTOBUF_C_TYPE_DOUBLE:
        return WIRE_64_BITS;
    default:
        return WIRE_VARINT;
    }
}

static vb_status take_scalar(struct node *node, const struct wire_field *encoded)
{
    union {
        uint32_t bits;
        float value;
    } narrow = {(uint32_t)encoded->bits};
    union {
        uint64_t bits;
        double value;
    } wide = {encoded->bits};
    switch (node->field->type) {
    case PROTOBUF_C_TYPE_STRING:
        return node_take_text(node, (const char *)encoded->contents.next, encoded->bits);
    case PROTOBUF_C_TYPE_FLOAT:
        node->real = narrow.value;
        break;
    case PROTOBUF_C_TYPE_DOUBLE:
        node->real = wide.value;
        break;
    case PROTOBUF_C_TYPE_BOOL:
        node->integer = encoded->bits != 0;
        break;
    case PROTOBUF_C_TYPE_INT64:
        node->integer = (int64_t)encoded->bits;
        break;
    default:
        node->integer = (int32_t)narrow.bits;
    }
    return VB_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion): no message of ours holds itself */
static vb_status read_message(struct document *document, struct node *message, struct wire wire,
                              int depth)
{
    while (wire.next < wire.end) {
        struct wire_field encoded;
        TRY(read_wire_field(&wire, &encoded));
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field(message->type, encoded.number);
        if (!field) {
            struct short_text number = {""};
            text_append(number.text, sizeof number.text, "#%" PRIu32, encoded.number);
            TRY(skip_group(&wire, encoded, depth));
            TRY(document_ignore(document, message, span_of(number.text)));
            continue;
        }
        struct node *node;
        TRY(document_open_field(document, message, field, &node));
        if (encoded.type != wire_type_of(field))
            return FAIL(VB_ERR_INVALID, "%s has the wrong wire type, so this is not a binary %s",
                        node_path(node).text, document->root->type->name);
        TRY(node->type ? read_message(document, node, encoded.contents, depth + 1)
                       : take_scalar(node, &encoded));
    }
    return VB_OK;
}

vb_status document_read_binary(struct document *document, const uint8_t *data, size_t bytes)
{
    return read_message(document, document->root, (struct wire){data, data, data + bytes}, 0);
}
