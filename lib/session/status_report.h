/* What a rank tells `verbena status`. */
#pragma once

#include "membership/membership.h"

void report_send(void *owner);
