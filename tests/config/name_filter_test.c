/* The syntax of VERBENA_IB_HCA and VERBENA_SOCKET_IFNAME. */
#include "config/name_filter.h"

#include "tests/config/environment.h"

Test(name_filter, follows_nccl)
{
    const struct {
        const char *filter, *name;
        int port;
        bool allowed;
    } cases[] = {
        {"", "eth0", -1, true},
        {"eth", "eth0", -1, true},
        {"eth0", "eth", -1, false},
        {"ib,eth", "eth1", -1, true},
        {"=eth", "eth0", -1, false},
        {"^docker,lo", "lo", -1, false},
        {"^docker,lo", "eth0", -1, true},
        {"mlx5_1", "mlx5_10", 1, true},
        {"=mlx5_1", "mlx5_10", 1, false},
        {"=mlx5_0:1,mlx5_1:2", "mlx5_1", 2, true},
        {"=mlx5_0:1,mlx5_1:2", "mlx5_1", 1, false},
        {"^=mlx5_1,mlx5_4", "mlx5_4", 1, false},
        {"^=mlx5_1,mlx5_4", "mlx5_10", 1, true},
        {"=^mlx5_1", "mlx5_1", 1, false},
        {"^mlx5_0:2", "mlx5_0", 1, true},
        {" = MLX5_0 : 1 , mlx5_2,\r\n", "mlx5_0", 1, true},
        {"ib,,", "eth0", -1, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_expect(name_filter_is_valid(cases[i].filter), "%s", cases[i].filter);
        cr_expect_eq(name_filter_allows(cases[i].filter, cases[i].name, cases[i].port),
                     cases[i].allowed, "\"%s\" on %s", cases[i].filter, cases[i].name);
    }
}

Test(name_filter, is_checked_at_load)
{
    const char *malformed[] = {
        "^", "=", ",", ":1", "mlx5:", "mlx5:x", "a:1:2", "a,^b", "a b", "ib*"};
    for (size_t i = 0; i < COUNT_OF(malformed); i++)
        cr_expect_not(name_filter_is_valid(malformed[i]), "%s", malformed[i]);
    EXPECT_REFUSAL("VERBENA_IB_HCA is \"mlx5:x\", but must be a comma list",
                   "VERBENA_IB_HCA=mlx5:x");
    EXPECT_REFUSAL("VERBENA_SOCKET_IFNAME is \"^\"", "VERBENA_SOCKET_IFNAME=^");
}
