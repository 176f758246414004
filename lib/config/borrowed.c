#include "config/borrowed.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "config/name_filter.h"
#include "config/nccl_files.h"

#define IB_TIMEOUT_MAX 31

/* ---- Their syntax ---- */

static vb_status as_it_is(struct span value, char text[SETTING_TEXT_MAX])
{
    text_append(text, SETTING_TEXT_MAX, "%.*s", value.length, value.start);
    return VB_OK;
}

/* NCCL reads numbers as C does, so 010 is 8. It ignores what follows, so a comment may. */
static vb_status read_number(struct span value, long long *number)
{
    char *end;
    errno = 0;
    *number = strtoll(value.start, &end, 0);
    struct span rest = span_between(end, span_end(value));
    if (errno || end == value.start || (rest.length && *rest.start != '#'))
        return FAIL(VB_ERR_INVALID, "it is not a whole number");
    return VB_OK;
}

static vb_status as_number(struct span value, char text[SETTING_TEXT_MAX])
{
    long long number;
    TRY(read_number(value, &number));
    text_append(text, SETTING_TEXT_MAX, "%lld", number);
    return VB_OK;
}

/* To NCCL, more than the greatest means never, as 0 does. */
static vb_status as_timeout(struct span value, char text[SETTING_TEXT_MAX])
{
    long long number;
    TRY(read_number(value, &number));
    text_append(text, SETTING_TEXT_MAX, "%lld", number > IB_TIMEOUT_MAX ? 0 : number);
    return VB_OK;
}

static vb_status unless_0(struct span value, char text[SETTING_TEXT_MAX], const char *meaning)
{
    long long number;
    TRY(read_number(value, &number));
    text_copy(text, SETTING_TEXT_MAX, number ? meaning : "");
    return VB_OK;
}

static vb_status no_verbs_if_set(struct span value, char text[SETTING_TEXT_MAX])
{
    return unless_0(value, text, "shm,tcp");
}

static vb_status off_if_set(struct span value, char text[SETTING_TEXT_MAX])
{
    return unless_0(value, text, "0");
}

static vb_status no_verbs_if_sockets(struct span value, char text[SETTING_TEXT_MAX])
{
    text_copy(text, SETTING_TEXT_MAX, span_equals(value, "Socket") ? "shm,tcp" : "");
    return VB_OK;
}

/* The value is the farthest distance at which a path is used. */
static vb_status off_if_local(struct span value, char text[SETTING_TEXT_MAX])
{
    bool never = span_equals(value, "LOC") || span_equals(value, "0");
    text_copy(text, SETTING_TEXT_MAX, never ? "0" : "");
    return VB_OK;
}

/* An entry is NAME[:PORT[:RAIL[:PLANE]]], and PORT may be empty. Verbena finds the rails itself. */
static vb_status as_devices(struct span value, char text[SETTING_TEXT_MAX])
{
    for (struct span entry; span_next_item(&value, &entry);) {
        struct span name = entry, port = {""}, rest;
        if (span_split(entry, ':', &name, &port))
            span_split(port, ':', &port, &rest);
        text_append(text, SETTING_TEXT_MAX, "%s%.*s%s%.*s", text[0] ? "," : "", name.length,
                    name.start, port.length ? ":" : "", port.length, port.start);
    }
    return VB_OK;
}

static vb_status as_interfaces(struct span value, char text[SETTING_TEXT_MAX])
{
    as_it_is(value, text);
    struct ifaddrs *interfaces;
    if (!name_filter_is_valid(text) || getifaddrs(&interfaces))
        return VB_OK; /* the setting's own check words a bad filter */
    bool found = false;
    for (const struct ifaddrs *next = interfaces; next; next = next->ifa_next)
        found |= next->ifa_addr && next->ifa_flags & IFF_UP &&
                 (next->ifa_addr->sa_family == AF_INET || next->ifa_addr->sa_family == AF_INET6) &&
                 name_filter_allows(text, next->ifa_name, -1);
    freeifaddrs(interfaces);
    return found ? VB_OK
                 : FAIL(VB_ERR_INVALID, "it allows no interface that is up with an address here");
}

/* Gloo takes whole names. */
static vb_status as_whole_interfaces(struct span value, char text[SETTING_TEXT_MAX])
{
    if (*value.start != '=')
        text_copy(text, SETTING_TEXT_MAX, "=");
    return as_interfaces(value, text);
}

/* NCCL has one more level, just above INFO. */
static vb_status as_log_level(struct span value, char text[SETTING_TEXT_MAX])
{
    return as_it_is(span_equals(value, "ABORT") ? span_of("INFO") : value, text);
}

/* Stdout is NCCL's default, so it asks for nothing. */
static vb_status as_log_file(struct span value, char text[SETTING_TEXT_MAX])
{
    if (span_equals(value, "/dev/stdout"))
        return VB_OK;
    as_it_is(value, text);
    return log_can_write(text) ? VB_OK : FAIL(VB_ERR_INVALID, "it cannot be written: %m");
}

const struct borrowed_variable borrowed_variables[] = {
    {"NCCL_SOCKET_IFNAME", "VERBENA_SOCKET_IFNAME", as_interfaces},
    {"GLOO_SOCKET_IFNAME", "VERBENA_SOCKET_IFNAME", as_whole_interfaces},
    {"NCCL_IB_DISABLE", "VERBENA_TRANSPORT", no_verbs_if_set},
    {"NCCL_NET", "VERBENA_TRANSPORT", no_verbs_if_sockets},
    {"NCCL_IB_HCA", "VERBENA_IB_HCA", as_devices},
    {"NCCL_IB_GID_INDEX", "VERBENA_IB_GID_INDEX", as_number},
    {"NCCL_IB_PKEY", "VERBENA_IB_PKEY", as_number},
    {"NCCL_IB_TC", "VERBENA_IB_TC", as_number},
    {"NCCL_IB_SL", "VERBENA_IB_SL", as_number},
    {"NCCL_IB_TIMEOUT", "VERBENA_IB_TIMEOUT", as_timeout},
    {"NCCL_IB_RETRY_CNT", "VERBENA_IB_RETRY_CNT", as_number},
    {"NCCL_IB_QPS_PER_CONNECTION", "VERBENA_IB_QPS_PER_CONNECTION", as_number},
    {"NCCL_IB_ECE_ENABLE", "VERBENA_IB_ECE", as_number},
    {"NCCL_IB_ADAPTIVE_ROUTING", "VERBENA_IB_ADAPTIVE_ROUTING", as_number},
    {"NCCL_P2P_DISABLE", "VERBENA_GPU_MAPPED", off_if_set},
    {"NCCL_P2P_LEVEL", "VERBENA_GPU_MAPPED", off_if_local},
    {"NCCL_NET_GDR_LEVEL", "VERBENA_GPU_DIRECT", off_if_local},
    {"NCCL_DEBUG", "VERBENA_DEBUG", as_log_level},
    {"NCCL_DEBUG_FILE", "VERBENA_DEBUG_FILE", as_log_file},
};
const size_t borrowed_variable_count = COUNT_OF(borrowed_variables);

/* ---- Borrowing ---- */

struct borrowing {
    struct nccl_files files;
    char text[SETTING_TEXT_MAX], origin[2 * SETTING_TEXT_MAX];
    struct refusal {
        struct line_text variable, value, reason;
    } refusals[COUNT_OF(borrowed_variables)];
    size_t refusal_count;
};

static vb_status try_value(const struct borrowed_variable *variable, struct span value, char *text)
{
    if (value.length >= SETTING_TEXT_MAX - 1)
        return FAIL(VB_ERR_INVALID, "it is too long");
    text[0] = '\0';
    TRY(variable->translate(value, text));
    const struct setting *setting = setting_find(variable->ours);
    if (setting_check(setting, text) == VB_OK)
        return VB_OK;
    char allowed[256];
    setting_describe_allowed(setting, allowed, sizeof allowed);
    return FAIL(VB_ERR_INVALID, "%s takes %s", variable->ours, allowed);
}

/* For the parts that find out later whether the value can be used. */
static void note_lender(struct settings *settings, const struct setting *setting, const char *name)
{
    const void *field = (const char *)settings + setting->offset;
    if (field == &settings->transports)
        settings->borrowed.transports = name;
    else if (field == settings->socket_ifname)
        settings->borrowed.socket_ifname = name;
    else if (field == settings->ib_hca)
        settings->borrowed.ib_hca = name;
    else if (field == &settings->ib_gid_index)
        settings->borrowed.ib_gid_index = name;
    else if (field == &settings->ib_pkey_index)
        settings->borrowed.ib_pkey_index = name;
}

static vb_status borrow(struct borrowing *work, const struct borrowed_variable *variable,
                        vb_config *layers, struct settings *settings)
{
    const struct setting *setting = setting_find(variable->ours);
    const char *own = layers->values[setting - setting_table].text, *path;
    struct span value = nccl_lookup(&work->files, variable->theirs, &path);
    if (span_of(own ?: "").length || !value.length)
        return VB_OK;
    text_copy(work->origin, sizeof work->origin, variable->theirs);
    if (path)
        text_append(work->origin, sizeof work->origin, " in %s", path);
    if (try_value(variable, value, work->text) != VB_OK) {
        work->refusals[work->refusal_count++] =
            (struct refusal){span_show(span_of(work->origin)), span_show(value),
                             span_show(span_of(vb_last_error()))};
        return VB_OK;
    }
    if (!work->text[0])
        return VB_OK;
    note_lender(settings, setting, variable->theirs);
    TRY(setting_parse(setting, work->text, settings));
    return config_give(layers, setting, span_of(work->text), work->origin);
}

vb_status borrowed_apply(vb_config *layers, struct settings *settings, struct borrowing **outcome)
{
    struct borrowing *work = *outcome = heap_calloc(1, sizeof *work);
    if (!work)
        return VB_ERR_NOMEM;
    nccl_files_read(&work->files);
    for (size_t row = 0; row < borrowed_variable_count; row++)
        TRY(borrow(work, &borrowed_variables[row], layers, settings));
    return VB_OK;
}

void borrowed_finish(struct borrowing *work)
{
    if (!work)
        return;
    if (work->files.problem.text[0])
        borrowed_warn("NCCL_CONF_FILE", work->files.files[0].path, work->files.problem.text);
    for (const struct refusal *next = work->refusals; next < work->refusals + work->refusal_count;
         next++)
        borrowed_warn(next->variable.text, next->value.text, next->reason.text);
    nccl_files_free(&work->files);
    free(work);
}

void borrowed_warn(const char *variable, const char *value, const char *reason)
{
    static _Atomic uint64_t said[2 * COUNT_OF(borrowed_variables)];
    uint64_t hash = hash_text(hash_text(0, variable), value) | 1;
    for (size_t i = 0; i < COUNT_OF(said); i++) {
        uint64_t seen = 0;
        if (atomic_compare_exchange_strong(&said[i], &seen, hash))
            break;
        if (seen == hash)
            return;
    }
    log_warn("%s is \"%s\", and is passed over: %s", variable, span_show(span_of(value)).text,
             reason);
}
