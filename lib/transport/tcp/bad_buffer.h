/* The errors for a buffer that the kernel refuses with EFAULT, which is this rank's own mistake.
 * Their status is not VB_ERR_INVALID, which would promise that the group is still usable. */
#pragma once

#include "base/util.h"
#include "verbena.h"

bool buffer_is_mapped(const void *start, size_t bytes);
vb_status fail_unreadable(const void *source, size_t bytes);
vb_status fail_unwritable(const void *destination, size_t bytes);
