#include "tests/perf/command.h"

Test(alloc, without_a_device_it_says_what_it_compares)
{
    struct shell *shell =
        run_script(3, "VERBENA_IB_HCA=absent verbena perf alloc -n 3 --max-growth 1e-6");
    expect_output(shell, "plain malloc and free, with no registration", 1);
    expect_output(shell, "which is above 1e-06", 1);
    shell = run_script(1, "VERBENA_IB_HCA=absent VERBENA_TRANSPORT=verbs verbena perf alloc");
    expect_output(shell, "asks for verbs", 1);
}

Test(alloc, growth_is_the_ratio_of_the_medians)
{
    json_t *document = output_as_json(run_script(0, "verbena perf alloc -n 3 --json"));
    json_t *live = json_object_get(document, "live");
    json_t *few = json_array_get(live, 0), *many = json_array_get(live, 2);
    cr_expect(number_at(few, "chunks") == 1000 && number_at(many, "chunks") == 100000);
    double ratio = number_at(json_object_get(many, "pool_ns"), "p50") /
                   number_at(json_object_get(few, "pool_ns"), "p50");
    cr_expect(is_near(number_at(document, "growth"), ratio));
    cr_expect_eq(json_array_size(json_object_get(document, "sizes")), 5);
    json_decref(document);
}
