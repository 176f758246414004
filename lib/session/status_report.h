/* What a rank tells `verbena status`. */
#pragma once

#include "membership/membership.h"

void report_send(struct membership *membership, struct connection *asker);
