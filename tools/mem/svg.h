/* A memory dump as a picture. */
#pragma once

#include "tools/mem/dump.h"

/* On stdout. */
void mem_print_svg(const struct mem_dump *dump);
