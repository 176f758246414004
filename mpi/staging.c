/* MPI does the packing, as a message from this rank to itself. MPI_Pack would stop at 2 GiB, and
 * some MPIs refuse it MPI_BOTTOM. */
#include "staging.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "device.h"
#include "errors.h"
#include "memory.h"

/* The least that MPI_TAG_UB may be. */
#define TAGS 32767
#define SLAB_BYTES (1 << 30)

static MPI_Comm self = MPI_COMM_NULL;
/* Copies dense memory, which may be on a GPU. */
static vb_comm *alone;
/* Each copy has its own tag, since other threads may be copying too. */
static atomic_uint copies;

vb_status staging_start(vb_comm *world)
{
    int rank = vb_rank(world);
    PMPI_Comm_dup(MPI_COMM_SELF, &self);
    PMPI_Comm_set_errhandler(self, MPI_ERRORS_RETURN);
    return vb_subgroup(world, &rank, 1, 0, &alone);
}

void staging_stop(void)
{
    if (alone)
        vb_finalize(alone);
    PMPI_Comm_free(&self);
}

int staging_create(const struct buffer *buffer, struct staging **made)
{
    struct staging *staging = malloc(sizeof *staging + buffer->blocks * sizeof *staging->block);
    char *data =
        staging ? memory_from_pool(buffer->bytes, "MPI staging") ?: malloc(buffer->bytes) : NULL;
    if (!data) {
        free(staging);
        return error_make(MPI_ERR_NO_MEM, "there is no memory for a packed copy of a buffer");
    }
    *staging = (struct staging){data, buffer->layout.is_dense ? MPI_DATATYPE_NULL : buffer->type,
                                .blocks = buffer->blocks};
    for (int i = 0; i < buffer->blocks; data += block_bytes(buffer, i++))
        staging->block[i] = (struct staged_block){block_address(buffer, i), data,
                                                  block_count(buffer, i), block_bytes(buffer, i)};
    *made = staging;
    return MPI_SUCCESS;
}

int staging_create_from_device(const struct buffer *buffer, struct staging **made)
{
    int code = MPI_SUCCESS;
    for (int i = 0; i < buffer->blocks; i++) {
        if (!block_bytes(buffer, i))
            continue;
        if (!device_holds(block_address(buffer, i), block_bytes(buffer, i)))
            return MPI_SUCCESS;
        /* For an output too, so that a capture stops every rank before anything is sent. */
        code = code ?: device_wait(block_address(buffer, i));
    }
    code = code ?: staging_create(buffer, made);
    if (code == MPI_SUCCESS)
        (*made)->is_by_driver = true;
    return code;
}

/* MPI_Type_dup would run the callbacks of the type's attributes. */
int staging_keep_type(struct staging *staging)
{
    if (staging->type == MPI_DATATYPE_NULL)
        return MPI_SUCCESS;
    int code = PMPI_Type_contiguous(1, staging->type, &staging->type);
    staging->owns_type = code == MPI_SUCCESS;
    return code ?: PMPI_Type_commit(&staging->type);
}

void staging_free(struct staging *staging)
{
    if (!staging)
        return;
    if (staging->owns_type)
        PMPI_Type_free(&staging->type);
    if (!memory_return_to_pool(staging->data))
        free(staging->data);
    free(staging);
}

/* ---- Copying ---- */

struct message {
    void *address;
    MPI_Count count;
    MPI_Datatype type;
};

static int send_to_self(struct message from, struct message to)
{
    int tag = (int)(copies++ % TAGS);
#if HAS_LARGE_COUNTS
    return PMPI_Sendrecv_c(from.address, from.count, from.type, 0, tag, to.address, to.count,
                           to.type, 0, tag, self, MPI_STATUS_IGNORE);
#else
    return PMPI_Sendrecv(from.address, (int)from.count, from.type, 0, tag, to.address,
                         (int)to.count, to.type, 0, tag, self, MPI_STATUS_IGNORE);
#endif
}

/* For more bytes than an int can count. */
static MPI_Datatype make_long_type(size_t bytes)
{
    MPI_Datatype slab, whole;
    int counts[] = {(int)(bytes / SLAB_BYTES), (int)(bytes % SLAB_BYTES)};
    PMPI_Type_contiguous(SLAB_BYTES, MPI_PACKED, &slab);
    PMPI_Type_create_struct(2, counts, (MPI_Aint[]){0, (MPI_Aint)(bytes - counts[1])},
                            (MPI_Datatype[]){slab, MPI_PACKED}, &whole);
    PMPI_Type_free(&slab);
    PMPI_Type_commit(&whole);
    return whole;
}

static int copy(const struct staging *staging, const struct staged_block *block, bool packs)
{
    if (!block->bytes)
        return MPI_SUCCESS;
    if (staging->is_by_driver)
        return device_copy(block->address, block->packed, block->bytes, packs);
    struct message own = {block->address, block->count, staging->type};
    struct message packed = {block->packed, (MPI_Count)block->bytes, MPI_PACKED};
    const struct message *from = packs ? &own : &packed, *to = packs ? &packed : &own;
    if (staging->type == MPI_DATATYPE_NULL) {
        vb_status status =
            vb_allgather(alone, from->address, to->address, block->bytes, VB_U8, NULL, NULL);
        return status == VB_OK ? MPI_SUCCESS : error_from_verbena(status);
    }
    if (block->bytes <= INT_MAX)
        return send_to_self(*from, *to);
    packed = (struct message){block->packed, 1, make_long_type(block->bytes)};
    int code = send_to_self(*from, *to);
    PMPI_Type_free(&packed.type);
    return code;
}

int staging_pack(const struct staging *staging, int first, int end)
{
    int code = MPI_SUCCESS;
    for (int i = first; i < end; i++)
        code = code ?: copy(staging, &staging->block[i], true);
    return code;
}

int staging_unpack(const struct staging *staging)
{
    int code = MPI_SUCCESS;
    for (int i = 0; i < staging->blocks; i++)
        code = code ?: copy(staging, &staging->block[i], false);
    return code;
}
