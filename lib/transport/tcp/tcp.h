/* The TCP transport, for ranks that share neither memory nor an RDMA fabric. */
#pragma once

#include "transport/transport.h"

vb_status tcp_transport_create(struct transport_context *context, struct transport **transport);
