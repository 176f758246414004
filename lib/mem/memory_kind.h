/* Where a buffer lies, which decides who can copy it and how a transport reaches it. */
#pragma once

enum __attribute__((packed)) memory_kind {
    MEMORY_HOST,
    MEMORY_DEVICE, /* a GPU's, which the CPU cannot touch; no call accepts it yet */
};
