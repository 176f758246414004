/* Asks the kernel which sizes of pages hold a buffer. */
#pragma once

#include "base/util.h"

/* Whether all but `small_bytes` of it lie on huge pages now. The time to tell grows with
 * `small_bytes`, and hardly with the buffer. Always false before Linux 6.7. */
bool is_on_huge_pages(const void *start, size_t bytes, size_t small_bytes);
