/* Ports that no other test can take. A socket that is bound but does not listen keeps its port from
 * all but a listener that asks for that very one. */
#pragma once

#include "base/socket.h"

/* Such a socket, on a free port of the numeric host. */
int port_hold(const char *host);
/* A loopback address whose port is held until the test ends. */
struct address port_reserve(void);
