/* A line is a subject and then key=value fields, whose values are read as settings' are. */
#include "sched/tuning_file.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/text.h"
#include "config/file.h"
#include "config/span.h"
#include "config/table.h"

#define HEADING "verbena-tuning"
#define FIELDS_MAX 4
#define RULE_BYTES_MAX (INT64_C(1) << 50)

/* ---- Fields ---- */

struct line_form {
    const char *example;
    int required; /* this many of the first fields */
    struct setting fields[FIELDS_MAX + 1];
};

#define INTEGER(key, least, most) key, .type = SETTING_INTEGER, .min = (least), .max = (most)
#define CHOICE(key, names) key, .type = SETTING_CHOICE, .choices = (names)

static const char *const type_names[] = {"any", "half", NULL};

static const struct line_form heading_form = {
    HEADING " version=1", 1, {{INTEGER("version", 1, INT32_MAX)}}};

enum { LINK_TRANSPORT, LINK_LATENCY, LINK_OVERHEAD, LINK_PER_BYTE };
static const struct line_form link_form = {
    "link transport=tcp latency_ns=20000 overhead_ns=4000 ps_per_byte=500",
    4,
    {{CHOICE("transport", transport_names)},
     {INTEGER("latency_ns", 0, TUNING_COST_MAX)},
     {INTEGER("overhead_ns", 0, TUNING_COST_MAX)},
     {INTEGER("ps_per_byte", 0, TUNING_COST_MAX)}}};

enum { GROUP_RANKS, GROUP_HOSTS, GROUP_TRANSPORT };
static const struct line_form group_form = {"group ranks=16 hosts=2 transport=verbs",
                                            3,
                                            {{INTEGER("ranks", 1, WORLD_SIZE_MAX)},
                                             {INTEGER("hosts", 1, WORLD_SIZE_MAX)},
                                             {CHOICE("transport", transport_names)}}};

enum { RULE_FROM, RULE_USE, RULE_TYPE };
static const struct line_form rule_form = {"allreduce from=64K use=ring",
                                           2,
                                           {{"from", .type = SETTING_SIZE, .max = RULE_BYTES_MAX},
                                            {CHOICE("use", algo_names)},
                                            {CHOICE("type", type_names)}}};

static struct span take_word(struct span *text)
{
    const char *start = text->start, *end = start;
    while (end < span_end(*text) && !isspace((unsigned char)*end) && *end != '=')
        end++;
    *text = span_between(end, span_end(*text));
    return span_between(start, end);
}

/* A value runs up to the next key, so it may hold spaces, as in "64 KiB". */
static struct span take_value(struct span *text)
{
    const char *start = text->start, *equals = memchr(start, '=', text->length);
    const char *end = equals ? span_end(span_between(start, equals)) : span_end(*text);
    while (equals && end > start && !isspace((unsigned char)end[-1]))
        end--;
    *text = span_between(end, span_end(*text));
    return span_between(start, end);
}

static vb_status read_fields(struct span text, const struct line_form *form, int64_t *values)
{
    bool given[FIELDS_MAX] = {false};
    while (text.length) {
        struct span rest = text, key = take_word(&text);
        int field = 0;
        while (form->fields[field].variable && !span_equals(key, form->fields[field].variable))
            field++;
        if (!form->fields[field].variable || !text.length || *text.start != '=')
            return FAIL(VB_ERR_INVALID, "cannot read \"%s\"; write the line like \"%s\"",
                        span_show(rest).text, form->example);
        if (given[field])
            return FAIL(VB_ERR_INVALID, "%s is given twice; remove one", span_show(key).text);
        given[field] = true;
        text = span_between(text.start + 1, span_end(text));
        TRY(setting_parse_number(&form->fields[field], take_value(&text), &values[field]));
    }
    for (int field = 0; field < form->required; field++)
        if (!given[field])
            return FAIL(VB_ERR_INVALID, "%s is missing; write the line like \"%s\"",
                        form->fields[field].variable, form->example);
    return VB_OK;
}

/* ---- Lines ---- */

static vb_status read_heading(struct span line)
{
    int64_t version = 0;
    if (!span_equals(take_word(&line), HEADING))
        return FAIL(VB_ERR_INVALID, "a tuning file must start with \"%s\"", heading_form.example);
    TRY(read_fields(line, &heading_form, &version));
    if (version > TUNING_VERSION)
        return FAIL(VB_ERR_INVALID,
                    "its version is %" PRId64 ", and this release reads up to %d; upgrade Verbena, "
                    "or run `verbena perf tune` again",
                    version, TUNING_VERSION);
    return VB_OK;
}

static vb_status read_link(struct span fields, struct tuning *tuning)
{
    int64_t values[FIELDS_MAX] = {0};
    TRY(read_fields(fields, &link_form, values));
    int transport = (int)values[LINK_TRANSPORT];
    if (tuning->has_link[transport])
        return FAIL(VB_ERR_INVALID, "there is already a link for %s; remove one",
                    transport_names[transport]);
    tuning->has_link[transport] = true;
    tuning->links[transport] =
        (struct link_cost){values[LINK_LATENCY], values[LINK_OVERHEAD], values[LINK_PER_BYTE]};
    return VB_OK;
}

static vb_status read_group(struct span fields, struct tuning *tuning)
{
    int64_t values[FIELDS_MAX] = {0};
    TRY(read_fields(fields, &group_form, values));
    struct tuned_group group = {values[GROUP_RANKS], values[GROUP_HOSTS], values[GROUP_TRANSPORT]};
    if (group.hosts > group.ranks)
        return FAIL(VB_ERR_INVALID, "hosts is %d, but may be at most ranks, %d", group.hosts,
                    group.ranks);
    if ((group.hosts == 1) != (group.transport == TRANSPORT_SHM))
        return FAIL(VB_ERR_INVALID, "transport must be shm for one host, and verbs or tcp for "
                                    "more; ranks that do not use shm count as a host each");
    if (tuning_find_group(tuning, group.ranks, group.hosts, group.transport))
        return FAIL(VB_ERR_INVALID, "there is already a group of this shape; merge the two");
    if (tuning->group_count == TUNED_GROUPS_MAX)
        return FAIL(VB_ERR_INVALID, "a file may have at most %d groups; remove some",
                    TUNED_GROUPS_MAX);
    tuning->groups[tuning->group_count++] = group;
    return VB_OK;
}

static vb_status check_covers(vb_algo algo, const struct plan *plan)
{
    if (algo == VB_ALGO_AUTO || sched_covers(algo, plan))
        return VB_OK;
    char usable[128] = "auto";
    for (vb_algo other = 0; other < ALGO_COUNT; other++)
        if (sched_covers(other, plan))
            text_append(usable, sizeof usable, ", %s", algo_names[other]);
    return FAIL(VB_ERR_INVALID, "%s does not cover %s in this group; use one of %s",
                algo_names[algo], collective_names[plan->collective], usable);
}

/* As a rule's size is written: it is 0 or a power of two. */
static struct short_text spell_size(size_t bytes)
{
    static const char *const units[] = {"", "K", "M", "G", "T"};
    size_t unit = 0;
    for (; bytes >= KIB && unit + 1 < COUNT_OF(units); unit++)
        bytes /= KIB;
    struct short_text spelling = {""};
    text_append(spelling.text, sizeof spelling.text, "%zu%s", bytes, units[unit]);
    return spelling;
}

static vb_status read_rule(enum collective collective, struct span fields, struct tuning *tuning)
{
    if (tuning->group_count == 0)
        return FAIL(VB_ERR_INVALID, "a rule needs a line like \"%s\" above it", group_form.example);
    struct tuned_group *group = &tuning->groups[tuning->group_count - 1];
    struct layout layout = {.size = group->ranks, .hosts = group->hosts};
    struct plan plan = {.collective = collective, .layout = &layout};
    int64_t values[FIELDS_MAX] = {0};
    TRY(read_fields(fields, &rule_form, values));
    TRY(check_covers(values[RULE_USE], &plan));

    int size_class = size_class_of(values[RULE_FROM]);
    if ((size_t)values[RULE_FROM] != size_class_start(size_class))
        return FAIL(VB_ERR_INVALID, "from must be 0 or a power of two; write %s or %s",
                    spell_size(size_class_start(size_class)).text,
                    spell_size(size_class_start(size_class + 1)).text);
    if (values[RULE_TYPE] && !plan_is(&plan, REDUCTIONS))
        return FAIL(VB_ERR_INVALID, "only a reduction depends on the type; remove type=half");
    struct rule *rule = &group->rules[collective][values[RULE_TYPE]][size_class];
    if (rule->exists)
        return FAIL(VB_ERR_INVALID, "this group already has a rule for %s from %s; remove one",
                    collective_names[collective], spell_size(values[RULE_FROM]).text);
    *rule = (struct rule){true, values[RULE_USE]};
    return VB_OK;
}

static vb_status read_line(struct span line, struct tuning *tuning)
{
    struct span fields = line, subject = take_word(&fields);
    if (span_equals(subject, "link"))
        return read_link(fields, tuning);
    if (span_equals(subject, "group"))
        return read_group(fields, tuning);
    for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
        if (span_equals(subject, collective_names[collective]))
            return read_rule(collective, fields, tuning);

    char subjects[256] = "link, group";
    for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
        text_append(subjects, sizeof subjects, ", %s", collective_names[collective]);
    return FAIL(VB_ERR_INVALID, "\"%s\" must start with one of %s, or with # for a comment",
                span_show(line).text, subjects);
}

static vb_status read_lines(const char *path, const char *text, struct tuning *tuning)
{
    bool has_heading = false;
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    for (int number = 1; *text; number++) {
        struct span line = span_between(text, text + strcspn(text, "#\r\n"));
        if (line.length && (has_heading ? read_line(line, tuning) : read_heading(line)) != VB_OK)
            return FAIL_WITHIN(VB_ERR_INVALID, "%s:%d", path, number);
        has_heading |= line.length > 0;
        text += strcspn(text, "\r\n");
        text += *text == '\r';
        text += *text == '\n';
    }
    if (!has_heading)
        return FAIL(VB_ERR_INVALID, "%s is empty; `verbena perf tune` writes a tuning file", path);
    return VB_OK;
}

/* ---- The file ---- */

static vb_status read_text(const char *path, const char *text, size_t bytes, struct tuning *tuning)
{
    if (strlen(text) != bytes)
        return FAIL(VB_ERR_INVALID, "%s is not plain text; save it as UTF-8", path);
    struct tuning *loaded = heap_calloc(1, sizeof *loaded);
    if (!loaded)
        return VB_ERR_NOMEM;
    vb_status status = read_lines(path, text, loaded);
    if (status == VB_OK)
        *tuning = *loaded;
    free(loaded);
    return status;
}

vb_status tuning_load(const char *path, struct tuning *tuning)
{
    char *text;
    size_t bytes;
    TRY(file_read(path, "a tuning file", TUNING_FILE_BYTES_MAX, &text, &bytes));
    vb_status status = read_text(path, text, bytes, tuning);
    free(text);
    return status;
}

static void print_rules(const struct tuned_group *group, enum collective collective, bool wide,
                        FILE *stream)
{
    for (int size_class = 0; size_class < SIZE_CLASSES; size_class++) {
        struct rule rule = group->rules[collective][wide][size_class];
        if (rule.exists)
            fprintf(stream, "%-14s %sfrom=%-5s use=%s\n", collective_names[collective],
                    wide ? "type=half " : "", spell_size(size_class_start(size_class)).text,
                    algo_names[rule.algo]);
    }
}

void tuning_print(const struct tuning *tuning, FILE *stream)
{
    fprintf(stream, HEADING " version=%d\n\n", TUNING_VERSION);
    for (int transport = 0; transport < TRANSPORT_COUNT; transport++) {
        const struct link_cost *link = &tuning->links[transport];
        if (tuning->has_link[transport])
            fprintf(stream,
                    "link transport=%s latency_ns=%" PRIu64 " overhead_ns=%" PRIu64
                    " ps_per_byte=%" PRIu64 "\n",
                    transport_names[transport], link->latency_ns, link->overhead_ns,
                    link->ps_per_byte);
    }
    for (int i = 0; i < tuning->group_count; i++) {
        const struct tuned_group *group = &tuning->groups[i];
        fprintf(stream, "\ngroup ranks=%d hosts=%d transport=%s\n", group->ranks, group->hosts,
                transport_names[group->transport]);
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            print_rules(group, collective, false, stream);
            print_rules(group, collective, true, stream);
        }
    }
}

uint64_t tuning_digest(const struct tuning *tuning)
{
    uint64_t digest = 0;
    for (int transport = 0; transport < TRANSPORT_COUNT; transport++) {
        const struct link_cost *link = &tuning->links[transport];
        digest = hash_mix(hash_mix(digest, tuning->has_link[transport]), link->latency_ns);
        digest = hash_mix(hash_mix(digest, link->overhead_ns), link->ps_per_byte);
    }
    for (int i = 0; i < tuning->group_count; i++) {
        const struct tuned_group *group = &tuning->groups[i];
        uint64_t hash =
            hash_mix(hash_mix(hash_mix(0, group->ranks), group->hosts), group->transport);
        for (size_t byte = 0; byte < sizeof group->rules; byte++)
            hash = hash_mix(hash, ((const uint8_t *)group->rules)[byte]);
        digest += hash; /* in any order */
    }
    return digest;
}

vb_status tuning_load_named(struct settings *settings, struct tuning *tuning)
{
    if (!settings->tuning_file[0])
        return VB_OK;
    TRY(WITHIN(tuning_load(settings->tuning_file, tuning), "VERBENA_TUNING_FILE"));
    settings->tuning_digest = tuning_digest(tuning);
    return VB_OK;
}
