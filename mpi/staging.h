/* A packed copy of a buffer, with its blocks end to end. Each rank stages for itself: the others
 * see the same bytes whatever its datatype is. Those that can fail give MPI's code. */
#pragma once

#include "buffer.h"

struct staging {
    char *data;
    MPI_Datatype type; /* MPI_DATATYPE_NULL if the buffer is dense */
    bool owns_type;
    bool is_by_driver; /* see device.h */
    int blocks;
    struct staged_block {
        char *address, *packed;
        MPI_Count count;
        size_t bytes;
    } block[];
};

vb_status staging_start(vb_comm *world);
void staging_stop(void);

int staging_create(const struct buffer *buffer, struct staging **staging);
/* For a dense buffer of a call that Verbena has refused. It makes none unless a GPU holds every
 * block, so that a bad address is refused again. */
int staging_create_from_device(const struct buffer *buffer, struct staging **staging);
/* Lets it outlive the program's handle on the datatype. */
int staging_keep_type(struct staging *staging);
/* From the block `first` up to `end`. */
int staging_pack(const struct staging *staging, int first, int end);
int staging_unpack(const struct staging *staging);
/* It takes NULL. */
void staging_free(struct staging *staging);
