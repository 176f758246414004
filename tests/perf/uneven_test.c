/* verbena perf uneven. */
#include "tests/perf/command.h"

Test(uneven, checks_each_form_up_to_the_last_size)
{
    struct shell *shell = run_script(0, "verbena perf uneven --np 3 -e 100K");
    expect_output(shell, "          12      102400         0\n", 5);
    expect_output(shell, "reduce_scatterv", 1);
    expect_output(run_script(0, "verbena perf uneven -e 0"), "   4           4         0\n", 5);
}
