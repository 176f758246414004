/* Protobuf's text format:
 *
 *     fields = { name [":"] (value | "[" [value {"," value}] "]") ["," | ";"] }
 *     value  = "{" fields "}" | "<" fields ">" | string {string} | ["-" | "+"] word
 *
 * Only a message may lack the colon. A NULL node stands for a field that is being skipped. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "config/document.h"
#include "config/tokens.h"

/* The reader recurses up to DOCUMENT_DEPTH_MAX times. A function with a text buffer is kept out of
 * line, so that the recursive frames stay small enough for a 32 KiB stack. */
#define OUT_OF_LINE __attribute__((noinline))

struct reader {
    struct document *document;
    struct tokens tokens;
    char *string; /* has room for the whole text */
    int depth;
};

/* Leaves the document's line at the token that was passed, which a later error may be about. */
static vb_status advance(struct reader *reader)
{
    reader->document->line = reader->tokens.line;
    vb_status status = tokens_advance(&reader->tokens);
    if (status != VB_OK)
        reader->document->line = reader->tokens.line;
    return status;
}

OUT_OF_LINE static vb_status expected(struct reader *reader, const char *wanted)
{
    if (reader->tokens.kind == TOKEN_END)
        return FAIL(VB_ERR_INVALID, "the text ends where %s should be", wanted);
    reader->document->line = reader->tokens.line;
    return FAIL(VB_ERR_INVALID, "`%s` stands where %s should be",
                span_show(reader->tokens.text).text, wanted);
}

/* An earlier zero does not count, since it means "not set". */
static vb_status check_first(const struct node *node)
{
    if (!node->type && node_is_set(node))
        return FAIL(VB_ERR_INVALID, "%s is given twice; remove one", node_path(node).text);
    return VB_OK;
}

OUT_OF_LINE static vb_status read_string(struct reader *reader, struct node *node)
{
    struct span first = reader->tokens.text;
    size_t bytes = 0;
    while (reader->tokens.kind == TOKEN_STRING) {
        struct span string = reader->tokens.text;
        TRY(advance(reader));
        TRY(token_unescape(string, reader->string, &bytes));
    }
    if (!node)
        return VB_OK;
    if (node->field->type != PROTOBUF_C_TYPE_STRING)
        return node_refuse(node, first);
    TRY(check_first(node));
    return node_take_text(node, reader->string, bytes);
}

static bool take_word(struct node *node, struct span word, bool negative)
{
    int64_t integer;
    double real;
    if (token_to_integer(word, negative, &integer))
        return node_take_integer(node, integer);
    if (token_to_real(word, negative, &real))
        return node_take_real(node, real);
    return !negative && node_take_name(node, word);
}

OUT_OF_LINE static vb_status read_word(struct reader *reader, struct node *node)
{
    const char *start = reader->tokens.text.start;
    bool negative = tokens_at(&reader->tokens, '-');
    if (negative || tokens_at(&reader->tokens, '+'))
        TRY(advance(reader));
    if (reader->tokens.kind != TOKEN_WORD)
        return expected(reader, "a value");
    struct span word = reader->tokens.text;
    TRY(advance(reader));
    if (!node)
        return VB_OK;
    TRY(check_first(node));
    if (!take_word(node, word, negative))
        return node_refuse(node, span_between(start, span_end(word)));
    return VB_OK;
}

/* An extension's name, or the type of an Any, stands in square brackets. */
static vb_status read_name(struct reader *reader, struct span *name)
{
    struct tokens *tokens = &reader->tokens;
    const char *start = tokens->text.start;
    if (tokens_at(tokens, '[')) {
        do
            TRY(advance(reader));
        while (tokens->kind == TOKEN_WORD || tokens_at(tokens, '/') || tokens_at(tokens, '-'));
        if (!tokens_at(tokens, ']'))
            return expected(reader, "`]`");
    } else if (tokens->kind != TOKEN_WORD || strchr("0123456789.", *start)) {
        return expected(reader, "a field's name");
    }
    *name = span_between(start, span_end(tokens->text));
    return advance(reader);
}

/* The field is NULL if it is to be skipped. */
OUT_OF_LINE static vb_status find_field(struct reader *reader, const struct node *message,
                                        const ProtobufCFieldDescriptor **field)
{
    struct span name;
    TRY(read_name(reader, &name));
    *field = NULL;
    if (!message)
        return VB_OK;
    *field = protobuf_c_message_descriptor_get_field_by_name(message->type, span_show(name).text);
    return *field ? VB_OK : document_ignore(reader->document, message, name);
}

/* NOLINTBEGIN(misc-no-recursion): document_check_depth bounds it */

static vb_status read_field(struct reader *reader, struct node *message);

static vb_status read_message(struct reader *reader, struct node *node)
{
    char closer = tokens_at(&reader->tokens, '{') ? '}' : '>';
    int line = reader->tokens.line;
    TRY(advance(reader));
    if (node && !node->type)
        return node_refuse(node, span_of("a message"));
    TRY(document_check_depth(++reader->depth));
    while (!tokens_at(&reader->tokens, closer)) {
        if (reader->tokens.kind == TOKEN_END)
            return FAIL(VB_ERR_INVALID, "the message that starts in line %d lacks its %c", line,
                        closer);
        TRY(read_field(reader, node));
    }
    reader->depth--;
    return advance(reader);
}

static vb_status read_value(struct reader *reader, struct node *message,
                            const ProtobufCFieldDescriptor *field, bool has_colon)
{
    struct node *node = NULL;
    if (field)
        TRY(document_open_field(reader->document, message, field, &node));
    if (tokens_at(&reader->tokens, '{') || tokens_at(&reader->tokens, '<'))
        return read_message(reader, node);
    if (!has_colon)
        return expected(reader, "`:` or `{`");
    return reader->tokens.kind == TOKEN_STRING ? read_string(reader, node)
                                               : read_word(reader, node);
}

static vb_status read_list(struct reader *reader, struct node *message,
                           const ProtobufCFieldDescriptor *field, bool has_colon)
{
    if (field && field->label != PROTOBUF_C_LABEL_REPEATED) {
        struct node *node;
        TRY(document_open_field(reader->document, message, field, &node));
        return node_refuse(node, span_of("a list"));
    }
    TRY(advance(reader));
    for (bool first = true; !tokens_at(&reader->tokens, ']'); first = false) {
        if (!first)
            TRY(tokens_at(&reader->tokens, ',') ? advance(reader) : expected(reader, "`,` or `]`"));
        TRY(read_value(reader, message, field, has_colon));
    }
    return advance(reader);
}

static vb_status read_field(struct reader *reader, struct node *message)
{
    const ProtobufCFieldDescriptor *field;
    TRY(find_field(reader, message, &field));
    bool has_colon = tokens_at(&reader->tokens, ':');
    if (has_colon)
        TRY(advance(reader));
    TRY(tokens_at(&reader->tokens, '[') ? read_list(reader, message, field, has_colon)
                                        : read_value(reader, message, field, has_colon));
    return tokens_at(&reader->tokens, ',') || tokens_at(&reader->tokens, ';') ? advance(reader)
                                                                              : VB_OK;
}

/* NOLINTEND(misc-no-recursion) */

vb_status document_read_text(struct document *document, const char *text, size_t bytes)
{
    struct reader reader = {
        document, {.next = text, .end = text + bytes, .line = 1}, heap_calloc(bytes, 1)};
    if (!reader.string)
        return VB_ERR_NOMEM;
    vb_status status = advance(&reader);
    while (status == VB_OK && reader.tokens.kind != TOKEN_END)
        status = read_field(&reader, document->root);
    free(reader.string);
    return status;
}
