#include "tests/support/port.h"

#include <criterion/criterion.h>

int port_hold(const char *host)
{
    struct address address;
    cr_assert_eq(address_parse(host, 0, &address), VB_OK);
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    cr_assert_eq(bind(fd, &address.any, address.length), 0, "cannot reserve a port on %s", host);
    /* After the bind, so that the port was nobody else's. */
    cr_assert_eq(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    return fd;
}

struct address port_reserve(void)
{
    return socket_own_address(port_hold("127.0.0.1"));
}
