/* A folder of memory dumps, as one line for each. */
#pragma once

#include "verbena.h"

/* A dump that cannot be read is named, and fails the call once the others have been printed. */
vb_status mem_print_folder(const char *path);
