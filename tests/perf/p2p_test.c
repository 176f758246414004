/* The point-to-point tests on shared memory and TCP. tests/guest/perf has them on verbs. */
#include <stdio.h>
#include <string.h>

#include "base/socket.h"
#include "tests/perf/command.h"

static json_t *row_of(json_t *document, size_t index)
{
    return json_array_get(json_object_get(document, "results"), index);
}

/* The numbers of the line after the heading. */
static int read_row(const struct shell *shell, const char *heading, double *columns, int most)
{
    const char *line = strstr(shell->output, heading);
    cr_assert_not_null(line, "no \"%s\" in:\n%s", heading, shell->output);
    char *next = strchr(line, '\n') + 1;
    int count = 0;
    for (; count < most && next[strspn(next, " \t")] != '\n'; count++)
        columns[count] = strtod(next, &next);
    return count;
}

/* The socket stays bound, without listening, and so keeps the port from all but the server. */
static int reserve_port(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    cr_assert_eq(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    struct address bound = socket_own_address(fd);
    return address_port(&bound);
}

Test(p2p, every_size_arrives_on_each_transport)
{
    static const char *const runs[][2] = {{"shm", "read_lat"}, {"shm", "read_bw -q 2 -b"},
                                          {"shm", "send_lat"}, {"shm", "send_bw -q 2 -t 3"},
                                          {"tcp", "send_lat"}, {"tcp", "send_bw -b -t 2"}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        json_t *document = output_as_json(
            run_script(0, "VERBENA_TRANSPORT=%s verbena perf %s --np 2 -a -n 3 --json", runs[i][0],
                       runs[i][1]));
        cr_expect_str_eq(json_string_value(json_object_get(document, "transport")), runs[i][0]);
        cr_expect(json_is_true(json_object_get(document, "ok")));
        cr_assert_eq(json_array_size(json_object_get(document, "results")), 23);
        for (int power = 1; power <= 23; power++) {
            json_t *row = row_of(document, power - 1);
            cr_expect_eq(number_at(row, "size"), 1 << power);
            cr_expect_eq(number_at(row, "iterations"), 3 * number_at(document, "qps"));
            cr_expect_eq(number_at(row, "wrong"), 0);
        }
        json_decref(document);
    }
}

Test(p2p, bandwidth_has_perftests_columns_and_units)
{
    double row[10];
    struct shell *shell = run_script(0, "verbena perf send_bw --np 2 -F");
    cr_assert_eq(read_row(shell,
                          " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   "
                          "MsgRate[Mpps]\n",
                          row, 10),
                 5);
    cr_expect(row[0] == 65536 && row[1] == 1000 && row[2] >= row[3], "%s", shell->output);
    cr_expect_float_eq(row[3], row[4] * 1e6 * 65536 / (1 << 20), 0.05);
    expect_output(shell, "TX depth        : 128", 1);

    shell = run_script(0, "verbena perf read_bw --np=2 --size=' 1k' --iters 70 --qp 3 --tx-depth 5 "
                          "--report_gbits --percentiles");
    cr_assert_eq(read_row(shell, "BW average[Gb/sec]", row, 10), 9);
    cr_expect(row[0] == 1024 && row[1] == 210, "%s", shell->output);
    cr_expect_float_eq(row[3], row[4] * 1e6 * 1024 * 8 / 1e9, 0.01);
    cr_expect(row[5] <= row[6] && row[6] <= row[7] && row[7] <= row[8] && row[8] > 0);
    expect_output(shell, "TX depth        : 5", 1);
}

Test(p2p, latency_has_perftests_columns)
{
    enum { BYTES, ITERATIONS, LEAST, MOST, TYPICAL, MEAN, DEVIATION, P99, P999 };
    double row[10];
    struct shell *shell = run_script(0, "verbena perf send_lat --np 2 -n 200");
    cr_assert_eq(read_row(shell,
                          " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    "
                          "t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% "
                          "percentile[usec] \n",
                          row, 10),
                 9);
    cr_expect(row[BYTES] == 2 && row[ITERATIONS] == 200 && row[LEAST] <= row[TYPICAL] &&
                  row[TYPICAL] <= row[P99] && row[P99] <= row[P999] && row[P999] == row[MOST] &&
                  row[LEAST] <= row[MEAN] && row[MEAN] <= row[MOST],
              "%s", shell->output);
}

Test(p2p, a_send_counts_half_a_round_trip_and_a_read_a_whole_one)
{
    for (int reads = 0; reads < 2; reads++) {
        json_t *document = output_as_json(
            run_script(0, "verbena perf %s_lat --np 2 -n 50 --json", reads ? "read" : "send"));
        json_t *row = row_of(document, 0);
        double round_trip_us = 1 / number_at(row, "msg_rate_mpps");
        cr_expect(is_near(number_at(json_object_get(row, "time_us"), "avg"),
                          round_trip_us / (reads ? 1 : 2)));
        json_decref(document);
    }
}

Test(p2p, a_duration_takes_the_place_of_iterations)
{
    double row[10];
    struct shell *shell = run_script(0, "VERBENA_TRANSPORT=tcp verbena perf send_lat --np 2 -D 1");
    cr_assert_eq(
        read_row(shell, " #bytes        #iterations       t_avg[usec]    tps average\n", row, 10),
        4);
    cr_expect_geq(row[1] / row[3], 0.99, "%s", shell->output);
}

Test(p2p, server_and_client_both_print_the_result)
{
    int port = reserve_port();
    struct shell *shell = run_script(0,
                                     "verbena perf send_bw -p %d --listen localhost -n 7 & "
                                     "verbena perf send_bw 127.0.0.1 -n 7 --port %d && wait $!",
                                     port, port);
    expect_output(shell, "Waiting for client", 1);
    expect_output(shell, " 65536      7 ", 2);
}

Test(p2p, ends_that_disagree_say_how)
{
    int port = reserve_port();
    struct shell *shell = run_script(1,
                                     "verbena perf send_bw -p %d --listen localhost -s 8 & "
                                     "verbena perf send_bw -p %d -b localhost || wait $!",
                                     port, port);
    expect_output(shell, "`send_bw -s 8 -n 1000 -q 1`", 2);
    expect_output(shell, "`send_bw -s 65536 -n 1000 -q 1 -b`", 2);
}

Test(p2p, a_lost_server_ends_the_client)
{
    for (int reads = 0; reads < 2; reads++) {
        int port = reserve_port();
        const char *test = reads ? "read_bw" : "send_lat";
        struct shell *shell =
            run_script(1,
                       "verbena perf %s -D 600 -p %d --listen localhost >/dev/null & server=$!; "
                       "{ verbena perf %s -D 600 -p %d localhost; echo status $? >&2; } | "
                       "{ grep -q '#bytes'; kill -9 $server; }; exit 1",
                       test, port, test, port);
        expect_output(shell, "status 1\n", 1);
        cr_expect_geq(shell_count(shell, "rank 0 (on "), 1, "%s", shell->output);
    }
}

Test(p2p, a_run_ends_when_its_output_is_lost)
{
    struct shell *shell = run_script(1, "verbena perf send_bw --np 2 -D 600 >/dev/full");
    expect_output(shell, "rank 0: cannot write the table: No space left on device", 1);
}

Test(p2p, thresholds_set_the_exit_status)
{
    run_script(0, "verbena perf send_bw --np 2 -n 5 --min-bw 1e-6");
    run_script(0, "verbena perf send_lat --np 2 -n 5 --max-lat 1e9");
    struct shell *shell = run_script(3, "verbena perf send_bw --np 2 -n 5 --min-bw 1e12 --json");
    expect_output(shell, "MB/sec, is below 1e+12", 1);
    expect_output(shell, "\"ok\": false", 1);
    shell = run_script(3, "verbena perf read_lat --np 2 -n 5 --max-lat 1e-9");
    expect_output(shell, "usec, is above 1e-09", 1);
}

Test(p2p, what_a_transport_lacks_is_an_error)
{
    static const char *const cases[][2] = {
        {"VERBENA_TRANSPORT=shm verbena perf write_bw --np 2", "shm, which has no one-sided write"},
        {"VERBENA_TRANSPORT=tcp verbena perf read_lat --np 2", "tcp, which has no one-sided read"},
        {"VERBENA_TRANSPORT=tcp verbena perf send_bw --np 2 -m 1024", "--mtu is for verbs"},
        {"verbena perf send_bw --np 2 -d absent0", "--ib-dev implies VERBENA_TRANSPORT=verbs"},
        {"verbena perf send_bw --np 2 -i 200", "no RDMA device has a port 200"},
        {"verbena run -n 3 verbena perf send_bw", "takes 2 ranks, and the job has 3"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct shell *shell = run_script(1, "%s", cases[i][0]);
        cr_expect_geq(shell_count(shell, cases[i][1]), 1, "%s", shell->output);
    }
}

Test(p2p, bad_flags_are_named)
{
    static const char *const cases[][2] = {
        {"write_bw -R", "-R, --rdma_cm: this flag of perftest is not supported"},
        {"write_bw -c UC", "--connection: this flag of perftest is not supported: queue pairs"},
        {"write_bw --post_list=4", "-l, --post_list: this flag of perftest"},
        {"write_bw --use_cuda=0", "--use_cuda"},
        {"write_bw -m 1500", "\"1500\" is not one of 256, 512"},
        {"write_bw -s 0", "not a size from 1 to 1G"},
        {"write_bw -s 2G", "not a size from 1 to 1G"},
        {"write_bw -d mlx5_0,mlx5_1", "not one device's name"},
        {"write_bw -S 16", "from 0 to 15"},
        {"write_bw -n", "-n needs a value"},
        {"write_bw -np 2", "--np, with two dashes"},
        {"write_bw --np 3", "takes 2 ranks"},
        {"write_bw --np 2 localhost", "takes no host"},
        {"write_bw localhost:1", "a port goes in -p"},
        {"write_bw localhost extra", "\"extra\" is not an option"},
        {"write_bw --max-lat 1", "only for the latency tests"},
        {"write_lat -q 2", "-q, --qp: it is only for the bandwidth tests"},
        {"send_lat -b", "only for the bandwidth tests"},
        {"read_bw -I 8", "only for the write and send tests"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct shell *shell = run_script(2, "verbena perf %s", cases[i][0]);
        expect_output(shell, cases[i][1], 1);
    }
    struct shell *shell = run_script(0, "verbena perf write_bw --help");
    expect_output(shell, "-t, --tx-depth N", 1);
    expect_output(shell, "rdma_cm", 0);
}
