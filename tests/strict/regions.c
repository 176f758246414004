/* Protection domains and memory regions. */
#include "tests/strict/layer.h"

#undef ibv_reg_mr

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    LOCKED;
    object_find(KIND_CONTEXT, context);
    if (refuses(VERB_ALLOC_PD))
        return NULL;
    struct ibv_pd *pd = REAL(ibv_alloc_pd, "1.1")(context);
    object_add((struct object){KIND_PD, pd, {context}});
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    LOCKED;
    object_remove(KIND_PD, pd);
    return released(VERB_DEALLOC_PD, REAL(ibv_dealloc_pd, "1.1")(pd));
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t bytes, uint64_t iova,
                                unsigned access)
{
    take_time(SLOW_REGISTRATION, bytes);
    LOCKED;
    object_find(KIND_PD, pd);
    CHECK(iova == (uintptr_t)start);
    REQUIRE(bytes && bytes <= layer.nic->profile.max_mr_size,
            "a region of %zu bytes is empty or above max_mr_size", bytes);
    REQUIRE(!(access & IBV_ACCESS_REMOTE_WRITE) || access & IBV_ACCESS_LOCAL_WRITE,
            "remote write access needs local write access");
    if (refuses(VERB_REG_MR))
        return NULL;
    struct ibv_mr *mr = REAL(ibv_reg_mr_iova2, "1.8")(pd, start, bytes, iova, access);
    object_add((struct object){KIND_MR, mr, {pd}});

    struct region *region = (struct region *)region_of_rkey(layer.nic, 0);
    CHECK(region);
    /* Soft-RoCE's rkey is its lkey, or 0 without remote access. Equal keys would hide a mix-up. */
    mr->rkey = mr->lkey;
    mr->lkey = ~mr->lkey;
    region->lkey = mr->lkey;
    region->start = iova;
    region->bytes = bytes;
    region->access = access;
    region->pd = pd;
    region->rkey = mr->rkey;
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t bytes, int access)
{
    return ibv_reg_mr_iova2(pd, start, bytes, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    LOCKED;
    object_find(KIND_MR, mr);
    REQUIRE(!work_uses_key(mr->lkey), "a buffer is deregistered before its completion");
    object_remove(KIND_MR, mr);
    ((struct region *)region_of_rkey(layer.nic, mr->rkey))->rkey = 0;
    return released(VERB_DEREG_MR, REAL(ibv_dereg_mr, "1.1")(mr));
}

bool region_holds(const struct region *region, uint64_t start, uint64_t bytes)
{
    return start >= region->start && bytes <= region->bytes &&
           start - region->start <= region->bytes - bytes;
}

const struct region *region_of_rkey(const struct nic *nic, uint32_t rkey)
{
    for (const struct region *region = nic->regions; region < nic->regions + REGIONS_MAX; region++)
        if (region->rkey == rkey)
            return region;
    return NULL;
}

const struct region *region_of_part(const struct ibv_pd *pd, const struct ibv_sge *part)
{
    for (size_t i = 0; i < REGIONS_MAX; i++) {
        const struct region *region = &layer.nic->regions[i];
        if (!region->rkey || region->lkey != part->lkey || region->pd != pd)
            continue;
        REQUIRE(region_holds(region, part->addr, part->length),
                "a buffer of %u bytes is outside the range of its lkey", part->length);
        return region;
    }
    breach("no region of the protection domain has lkey 0x%x", part->lkey);
}
