/* The three encodings: what is accepted, what is refused, and the limits. */
#include <stdlib.h>
#include <string.h>

#include "config/document.h"
#include "tests/config/message.h"

Test(encodings, the_samples_agree)
{
    static const char *const names[] = {"elastic", "task", "kubeflow-task", "config-proto"};
    static const char *const endings[] = {"pb", "json", "pbtxt"};
    for (size_t i = 0; i < COUNT_OF(names) * COUNT_OF(endings); i++) {
        bool is_job = i / 3 < 3;
        struct short_text entry = {""};
        text_append(entry.text, sizeof entry.text, "VERBENA_%s=" SAMPLES "%s.%s",
                    is_job ? "JOB" : "CONFIG", names[i / 3], endings[i % 3]);
        environment_replace(ENVIRONMENT(entry.text));
        expect_settings(
            NULL, is_job
                      ? "MIN_REPLICAS=1 MAX_REPLICAS=4 NPROC_PER_NODE=2 MAX_RESTARTS=3"
                      : "JOB_ID=résnet-50 TIMEOUT_MS=30000 HEARTBEAT_TIMEOUT_MS=5000 "
                        "POOL_LIMIT=536870912 POOL_TIMESTAMPS=1 POOL_FRAGMENTATION_FRACTION=0.05 "
                        "NUMA_AFFINITY=1 TIMELINE_STEP=10 JOB_VERSION=3");
    }
}

Test(encodings, empty_means_the_defaults)
{
    GIVES(JOB, BINARY, "", "");
    GIVES(JOB, JSON, " \r\n", "");
    GIVES(JOB, JSON, "{}", "");
    GIVES(JOB, TEXT, "\xef\xbb\xbf# nothing", "");
    GIVES(PROTO, TEXT, "operation_timeout_in_ms: 0 gpu_options { allocator_type: '' }", "");
}

Test(encodings, text_in_all_its_spellings)
{
    GIVES(PROTO, TEXT, "# note\r\ngraph_options: < timeline_step : 0x10; >, # more\r\n",
          "TIMELINE_STEP=16");
    GIVES(PROTO, TEXT, "graph_options{timeline_step:010}graph_options{enable_bfloat16_sendrecv:t}",
          "BF16_WIRE=1 TIMELINE_STEP=8");
    GIVES(PROTO, TEXT, "gpu_options { per_process_gpu_memory_fraction: 2.5e-1f }",
          "POOL_FRACTION=0.25");
    GIVES(PROTO, TEXT, "log_device_placement: True", "LOG_PLACEMENT=1");
    GIVES(PROTO, TEXT,
          "experimental{session_metadata{name: 'a\\x62' "
          "\"\\143#'\\\"\"\n'\\u00e9\\303\\251\\ud83d\\ude00\\U0001F600'}}",
          "JOB_ID=abc#'\"éé😀😀");
    GIVES(BATCHING_OPTIONS, TEXT, "max_batch_size: 0b11 batch_timeout_micros: +30_000",
          "MAX_BATCH_SIZE=3 BATCH_TIMEOUT_US=30000");
    GIVES(RUN_OPTIONS, TEXT, "trace_level: 2", "TRACE_LEVEL=hardware");
    GIVES(RUN_OPTIONS, TEXT,
          "a: -inf b: [1, 'x\\0}'] c [{d: E}, <>] [x.y/z.W] { timeout_in_ms: 9 } e: [] "
          "timeout_in_ms: 5",
          "TIMEOUT_MS=5");
}

Test(encodings, bad_text_gets_its_line)
{
    REFUSED(JOB, TEXT, "# a\r\n\r\nmin_replicas: two\r\n\r\n",
            "data:3: min_replicas is two, but must be an integer");
    REFUSED(JOB, TEXT, "workers: 1\nworkers: 2", "data:2: workers is given twice");
    REFUSED(JOB, TEXT, "workers: 4294967297", "of at most 32 bits");
    REFUSED(JOB, TEXT, "workers: 1.000", "workers is 1.000");
    REFUSED(JOB, TEXT, "workers: [1]", "workers is a list");
    REFUSED(JOB, TEXT, "\nworkers = 4", "data:2: `=` stands where `:` or `{` should be");
    REFUSED(JOB, TEXT, "workers:", "ends where a value should be");
    REFUSED(JOB, TEXT, "elastic_config {\nmin_replicas: 1", "starts in line 1 lacks its }");
    REFUSED(JOB, TEXT, "elastic_config { >", "`>` stands where a field's name");
    REFUSED(JOB, TEXT, "rdzv_backend: c10d", "must be text in quotes");
    REFUSED(JOB, TEXT, "rdzv_backend:\n'c10d\n'", "data:2: a string is not closed");
    REFUSED(JOB, TEXT, "rdzv_backend: '\\q'", "an escape that does not exist");
    REFUSED(JOB, TEXT, "rdzv_backend: 'etcd\\0'", "\"etcd?\", but must be UTF-8");
    REFUSED(JOB, TEXT, "rdzv_backend: '\\033[2J'", "\"?[2J\", but must be one of static");
    REFUSED(JOB, TEXT, "rdzv_backend: 'é\\u202e'", "\"é?\", but must be one of static");
    REFUSED(JOB, TEXT, "\xff\xfew\0o\0", "save it as UTF-8");
    REFUSED(RUN_OPTIONS, TEXT, "trace_level: ALL", "one of NO_TRACE, SOFTWARE_TRACE");
}

Test(encodings, json_in_all_its_spellings)
{
    GIVES(JOB, JSON,
          "\xef\xbb\xbf{\"min_replicas\": 2.0,\r\n\"maxReplicas\": \"3\", \"nprocPerNode\": "
          "\"1e1\", \"rdzvBackend\": null, \"maxRestarts\": 1e0}",
          "MIN_REPLICAS=2 MAX_REPLICAS=3 NPROC_PER_NODE=10 MAX_RESTARTS=1");
    GIVES(RUN_OPTIONS, JSON, "{\"x\": [18446744073709551615, \"\\u0000\", {}], \"traceLevel\": 3}",
          "TRACE_LEVEL=full");
    GIVES(PROTO, JSON,
          "{\"gpuOptions\": null, \"experimental\": {\"sessionMetadata\": {\"version\": "
          "\"9007199254740993\"}}}",
          "JOB_VERSION=9007199254740993");
    REFUSED(JOB, JSON, "{\"elasticConfig\": {\"minReplicas\": 2.5}}",
            "data: elastic_config.min_replicas is 2.5");
    REFUSED(JOB, JSON, "{\"workers\": true}", "workers is true");
    REFUSED(JOB, JSON, "{\"minReplicas\": 1, \"min_replicas\": 2}", "both spellings");
    REFUSED(JOB, JSON, "{\"workers\": 1,\n\"workers\": 2}",
            "data:2: it is not valid JSON: duplicate");
    REFUSED(JOB, JSON, "{\"workers\": 1,\r\n}", "near '}'; remove the comma before it");
    REFUSED(JOB, JSON, "{\"x\": [1, ]}", "near ']'; remove the comma before it");
    REFUSED(JOB, JSON, "// four\n{\"workers\": 4}", "JSON has no comments");
    REFUSED(JOB, JSON, "{\"workers\": 4 # four\n}", "JSON has no comments");
    REFUSED(JOB, JSON, "[]", "must be a JSON object");
    REFUSED(PROTO, JSON, "{\"clusterDef\": {\"job\": {}}}", "cluster_def.job must be a list");
    REFUSED(PROTO, JSON, "{\"gpuOptions\": {\"perProcessGpuMemoryFraction\": \"NaN\"}}",
            "a number from 0 to 1");
}

Test(encodings, binary_skips_merges_and_checks)
{
    /* Unknown fields of each wire type, a group that holds a field 2, and then field 2 twice. */
    GIVES(RUN_OPTIONS, BINARY,
          "\x18\x01\x21"
          "12345678\x2a\x01x\x35"
          "1234\x4b\x10\x09\x4c\x10\x04\x10\x05",
          "TIMEOUT_MS=5");
    GIVES(PROTO, BINARY, "\x52\x02\x40\x03\x52\x02\x38\x01", "BF16_WIRE=1 TIMELINE_STEP=3");
    REFUSED(RUN_OPTIONS, BINARY, "\x10\x80", "a number is cut short, at byte 2");
    REFUSED(RUN_OPTIONS, BINARY, "\x2a\x05x", "a field is cut short");
    REFUSED(RUN_OPTIONS, BINARY, "\x4b\x54", "a group ends that did not start");
    REFUSED(RUN_OPTIONS, BINARY, "\x12\x00", "timeout_in_ms has the wrong wire type");
    REFUSED(PROTO, BINARY, "\x32\x03\x12\x01\xff", "allocator_type is \"?\", but must be UTF-8");
    REFUSED(BATCHING_OPTIONS, BINARY, "\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
            "max_batch_size is \"-1\"");
}

static struct literal nest(vb_encoding encoding, const char *open, const char *close, int depth)
{
    static char text[DOCUMENT_BYTES_MAX];
    char *end = text;
    for (int i = 0; i < depth; i++)
        end = stpcpy(end, open);
    end = stpcpy(end, encoding == VB_ENCODING_JSON ? "1" : "");
    for (int i = 0; i < depth; i++)
        end = stpcpy(end, close);
    return (struct literal){VB_CONFIG_PROTO, encoding, text, end - text};
}

Test(encodings, depth_is_limited)
{
    static const char *const brackets[][2] = {[VB_ENCODING_BINARY] = {"\x0b", "\x0c"},
                                              [VB_ENCODING_JSON] = {"{\"a\":", "}"},
                                              [VB_ENCODING_TEXT] = {"a{", "}"}};
    for (vb_encoding encoding = 0; encoding <= VB_ENCODING_TEXT; encoding++) {
        const char *open = brackets[encoding][0], *close = brackets[encoding][1];
        literal_expect(nest(encoding, open, close, 64), "");
        literal_expect_refusal(nest(encoding, open, close, 65), "nested more than 64 deep");
        literal_expect_refusal(nest(encoding, open, close, 100000), "nested more than 64 deep");
    }
}

Test(encodings, size_is_limited)
{
    static char blanks[DOCUMENT_BYTES_MAX + 2];
    memset(blanks, ' ', DOCUMENT_BYTES_MAX + 1);
    literal_expect((struct literal){VB_CONFIG_JOB, VB_ENCODING_TEXT, blanks, DOCUMENT_BYTES_MAX},
                   "");
    literal_expect_refusal(
        (struct literal){VB_CONFIG_JOB, VB_ENCODING_TEXT, blanks, DOCUMENT_BYTES_MAX + 1},
        "longer than a config may be, 1 MiB");
}

Test(encodings, bad_calls_and_files_are_refused)
{
    vb_config *config = literal_config(LITERAL(JOB, TEXT, ""));
    cr_expect_eq(vb_config_load_file(NULL, VB_CONFIG_JOB, SAMPLES "task.pb"), VB_ERR_INVALID);
    cr_expect_eq(vb_config_load_file(config, VB_CONFIG_JOB, NULL), VB_ERR_INVALID);
    cr_expect_eq(vb_config_load_file(config, (vb_config_message)4, SAMPLES "task.pb"),
                 VB_ERR_INVALID);
    cr_expect_eq(vb_config_load_bytes(config, VB_CONFIG_JOB, (vb_encoding)3, "", 0),
                 VB_ERR_INVALID);
    cr_expect_eq(vb_config_load_bytes(config, VB_CONFIG_JOB, VB_ENCODING_TEXT, NULL, 1),
                 VB_ERR_INVALID);
    cr_expect_eq(vb_config_load_bytes(config, VB_CONFIG_JOB, VB_ENCODING_TEXT, NULL, 0), VB_OK);
    vb_config_destroy(config);
    EXPECT_REFUSAL("VERBENA_JOB: job.yaml must end in .pb", "VERBENA_JOB=job.yaml");
    EXPECT_REFUSAL("VERBENA_CONFIG: cannot open none.JSON", "VERBENA_CONFIG=none.JSON");
}
