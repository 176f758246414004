/* The tuning file's format, digest and limits. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "sched/tuning_file.h"
#include "tests/config/environment.h"

#define HEADING "verbena-tuning version=1\n"
#define GROUP "group ranks=4 hosts=2 transport=tcp\n"
#define LINK "link transport=tcp latency_ns=1 overhead_ns=2 ps_per_byte=3\n"

/* Users keep such files, so every later release must read this text, and to the same effect. */
static const char version_1[] =
    HEADING "\n" LINK "\n" GROUP "allreduce      from=0     use=doubling\n"
            "allreduce      from=64K   use=ring\n"
            "allreduce      type=half from=1M    use=direct\n"
            "\ngroup ranks=2 hosts=1 transport=shm\n"
            "reduce_scatter from=2G    use=auto\n";

static struct tuning tuning;

static struct short_text file_of(const char *text, size_t length)
{
    struct short_text path = {""};
    int fd = memfd_create("tuning", 0);
    cr_assert_eq(write(fd, text, length), (ssize_t)length);
    text_append(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

static vb_status load(const char *text)
{
    return tuning_load(file_of(text, strlen(text)).text, &tuning);
}

static uint64_t digest_of(const char *text)
{
    cr_assert_eq(load(text), VB_OK, "%s", vb_last_error());
    return tuning_digest(&tuning);
}

static void expect_refusal(vb_status status, const char *words)
{
    cr_expect_eq(status, VB_ERR_INVALID, "no refusal with \"%s\"", words);
    cr_expect(strstr(vb_last_error(), words), "\"%s\" is not in: %s", words, vb_last_error());
}

Test(tuning_file, version_1_is_read_and_written)
{
    cr_assert_eq(load(version_1), VB_OK, "%s", vb_last_error());
    const struct link_cost *link = &tuning.links[TRANSPORT_TCP];
    cr_expect(link->latency_ns == 1 && link->overhead_ns == 2 && link->ps_per_byte == 3);
    cr_expect(tuning.has_link[TRANSPORT_TCP] && !tuning.has_link[TRANSPORT_SHM]);
    const struct tuned_group *group = tuning_find_group(&tuning, 4, 2, TRANSPORT_TCP);
    cr_assert(group);
    cr_expect_eq(group->rules[COLLECTIVE_ALLREDUCE][0][0].algo, VB_ALGO_DOUBLING);
    cr_expect_eq(group->rules[COLLECTIVE_ALLREDUCE][0][size_class_of(64 * KIB)].algo, VB_ALGO_RING);
    cr_expect_eq(group->rules[COLLECTIVE_ALLREDUCE][1][size_class_of(MIB)].algo, VB_ALGO_DIRECT);

    char printed[KIB] = "";
    FILE *stream = fmemopen(printed, sizeof printed, "w");
    tuning_print(&tuning, stream);
    fclose(stream);
    cr_expect_str_eq(printed, version_1);
}

Test(tuning_file, spelling_comments_and_order_do_not_matter)
{
    cr_expect_eq(digest_of("\xef\xbb\xbf# n\xc3\xb8te\r\n\r\n  Verbena-Tuning  Version = 1 \r\n"
                           "GROUP hosts=1 ranks=2 transport=SHM # small\r"
                           "\tReduce_Scatter\tuse=Auto\tfrom=2 GiB\r\n" GROUP
                           "allreduce from = 1024k type = HALF use = direct\n"
                           "allreduce from=65536 use=ring type=any\n" LINK
                           "allreduce from=0 use=doubling"),
                 digest_of(version_1));
}

Test(tuning_file, any_difference_in_meaning_changes_the_digest)
{
    static const char *const files[] = {
        HEADING,
        HEADING LINK,
        HEADING "link transport=verbs latency_ns=1 overhead_ns=2 ps_per_byte=3",
        HEADING "link transport=tcp latency_ns=0 overhead_ns=0 ps_per_byte=0",
        HEADING "link transport=tcp latency_ns=2 overhead_ns=1 ps_per_byte=3",
        HEADING "link transport=tcp latency_ns=1 overhead_ns=2 ps_per_byte=4",
        HEADING GROUP "reduce from=1K use=ring",
        HEADING GROUP "reduce from=2K use=ring",
        HEADING GROUP "reduce from=1K use=tree",
        HEADING GROUP "reduce from=1K use=ring type=half",
        HEADING GROUP "broadcast from=1K use=ring",
        HEADING "group ranks=4 hosts=3 transport=tcp\nreduce from=1K use=ring",
        HEADING "group ranks=5 hosts=2 transport=tcp\nreduce from=1K use=ring",
        HEADING "group ranks=4 hosts=2 transport=verbs\nreduce from=1K use=ring",
    };
    uint64_t digests[COUNT_OF(files)];
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        digests[i] = digest_of(files[i]);
        for (size_t j = 0; j < i; j++)
            cr_expect_neq(digests[i], digests[j], "%s\nand\n%s", files[i], files[j]);
    }
}

Test(tuning_file, a_bad_line_is_named_with_its_fix)
{
    static const char *const cases[][2] = {
        {"# nothing\n", "is empty"},
        {"\r\n" GROUP, ":2: a tuning file must start with \"verbena-tuning version=1\""},
        {"verbena-tuning version=2\nnovelty",
         ":1: its version is 2, and this release reads up to 1"},
        {HEADING "alreduce from=0", ":2: \"alreduce from=0\" must start with one of link, group, "},
        {HEADING "allreduce from=0 use=ring", ":2: a rule needs a line like \"group "},
        {HEADING GROUP "reduce 0 ring", ":3: cannot read \"0 ring\"; write the line like"},
        {HEADING GROUP "reduce \033[2J", ":3: cannot read \"?[2J\""},
        {HEADING GROUP "reduce size=0 use=ring", ":3: cannot read \"size=0 use=ring\""},
        {HEADING GROUP "reduce from=0", ":3: use is missing"},
        {HEADING GROUP "reduce from= use=ring", ":3: from is \"\", but must be a size"},
        {HEADING GROUP "reduce from=0 from=1 use=ring", ":3: from is given twice"},
        {HEADING GROUP "reduce from=0 use=ring tree",
         ":3: use is \"ring tree\", but must be one of"},
        {HEADING GROUP "reduce from=100K use=ring", "power of two; write 64K or 128K"},
        {HEADING GROUP "gather from=0 use=ring", "use one of auto, tree, direct"},
        {HEADING GROUP "reduce from=0 use=local", "local does not cover reduce in this group"},
        {HEADING GROUP "gather from=0 use=tree type=half", ":3: only a reduction depends"},
        {HEADING GROUP "reduce from=1K use=auto\nreduce from=1024 use=tree",
         ":4: this group already"},
        {HEADING GROUP GROUP, ":3: there is already a group"},
        {HEADING LINK LINK, ":3: there is already a link for tcp"},
        {HEADING "group ranks=2 hosts=3 transport=tcp", ":2: hosts is 3"},
        {HEADING "group ranks=2 hosts=1 transport=tcp", ":2: transport must be shm for one host"},
        {HEADING "link latency_ns=1,500", ":2: latency_ns is \"1,500\", but must be an integer"},
        {HEADING "link latency_ns=-1", ":2: latency_ns is \"-1\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(load(cases[i][0]), cases[i][1]);
        expect_refusal(VB_ERR_INVALID, "/proc/self/fd/");
    }
}

Test(tuning_file, limits_hold_exactly)
{
    static char text[TUNING_FILE_BYTES_MAX + 2] = HEADING;
    for (int group = 0; group < TUNED_GROUPS_MAX; group++)
        text_append(text, sizeof text, "group ranks=%d hosts=1 transport=shm\n", group + 2);
    cr_expect_eq(load(text), VB_OK);
    text_append(text, sizeof text, GROUP);
    expect_refusal(load(text), "at most 16 groups");

    memset(text + strlen(HEADING), '#', TUNING_FILE_BYTES_MAX - strlen(HEADING));
    cr_expect_eq(load(text), VB_OK);
    text[TUNING_FILE_BYTES_MAX] = '#';
    expect_refusal(load(text), "longer than a tuning file may be, 256 KiB");
}

Test(tuning_file, what_is_no_text_file_is_refused)
{
    expect_refusal(tuning_load("/no/such/file", &tuning), "cannot open /no/such/file: No such");
    expect_refusal(tuning_load("/", &tuning), "not a regular file");
    expect_refusal(tuning_load("/dev/zero", &tuning), "not a regular file");
    expect_refusal(tuning_load(file_of("\xff\xfev\0e\0", 6).text, &tuning), "save it as UTF-8");

    struct settings settings = LOAD("VERBENA_TUNING_FILE=/no/such/file");
    expect_refusal(tuning_load_named(&settings, &tuning), "VERBENA_TUNING_FILE: cannot open");
}
