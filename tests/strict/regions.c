/* Protection domains and memory regions, on the host and on the simulated GPU. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/strict/layer.h"
#include "tests/support/device.h"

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

/* ---- The simulated GPU ---- */

bool is_on_gpu(uint64_t address)
{
    return device_is_started() && SIM(cuda_sim_is_device_address)((void *)address);
}

static struct gpu_view *view_of(const struct region *region)
{
    return &layer.views[region - layer.nic->regions];
}

static size_t gpu_bytes(unsigned ways)
{
    size_t bytes = 0;
    for (size_t i = 0; i < REGIONS_MAX; i++)
        bytes += layer.views[i].way & ways ? layer.nic->regions[i].bytes : 0;
    return bytes;
}

size_t strict_gpu_bytes(unsigned ways)
{
    LOCKED;
    return gpu_bytes(ways);
}

static bool bar1_has_room(size_t bytes)
{
    size_t limit = layer.nic->profile.bar1_bytes;
    errno = ENOMEM;
    return !limit || gpu_bytes(WAY_DMABUF | WAY_PEERMEM) + bytes <= limit;
}

/* What Soft-RoCE is to register. */
static void *view_pages(struct gpu_view *view, const struct ibv_pd *pd, size_t bytes)
{
    if (!(layer.nic->profile.misses_gpu[object_find(KIND_CONTEXT, pd->context)->second] &
          view->way))
        return view->contents;
    size_t page = getpagesize();
    CHECK((view->astray = aligned_alloc(page, round_up(bytes, page) + page)));
    return view->astray + (uintptr_t)view->contents % page;
}

const void *region_contents(const struct region *region, uint64_t address)
{
    const struct gpu_view *view = view_of(region);
    if (!view->way)
        return (const void *)address;
    REQUIRE(!SIM(cuda_sim_nic_is_stale)(view->contents), "a region's device memory was freed");
    return view->contents + (address - region->start);
}

/* ---- Regions ---- */

static bool may_register(struct ibv_pd *pd, size_t bytes, unsigned access)
{
    object_find(KIND_PD, pd);
    REQUIRE(bytes && bytes <= layer.nic->profile.max_mr_size,
            "a region of %zu bytes is empty or above max_mr_size", bytes);
    REQUIRE(!(access & IBV_ACCESS_REMOTE_WRITE) || access & IBV_ACCESS_LOCAL_WRITE,
            "remote write access needs local write access");
    return !refuses(VERB_REG_MR);
}

static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t iova, size_t bytes, unsigned access,
                                 struct gpu_view view)
{
    if (view.way && !view.contents)
        return NULL;
    void *pages = view.way ? view_pages(&view, pd, bytes) : (void *)iova;
    struct ibv_mr *mr = REAL(ibv_reg_mr_iova2, "1.8")(pd, pages, bytes, iova, access);
    object_add((struct object){KIND_MR, mr, {pd}});

    struct region *region = (struct region *)region_of_rkey(layer.nic, 0);
    CHECK(region);
    *view_of(region) = view;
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

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t bytes, uint64_t iova,
                                unsigned access)
{
    take_time(SLOW_REGISTRATION, bytes);
    LOCKED;
    CHECK(iova == (uintptr_t)start);
    if (!may_register(pd, bytes, access))
        return NULL;
    if (!is_on_gpu(iova))
        return add_region(pd, iova, bytes, access, (struct gpu_view){0});
    if (!bar1_has_room(bytes))
        return NULL;
    return add_region(pd, iova, bytes, access,
                      (struct gpu_view){WAY_PEERMEM, SIM(cuda_sim_nic_attach)(start, bytes)});
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t bytes, int access)
{
    return ibv_reg_mr_iova2(pd, start, bytes, (uintptr_t)start, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t bytes, uint64_t iova,
                                 int fd, int access)
{
    take_time(SLOW_REGISTRATION, bytes);
    LOCKED;
    REQUIRE((offset - iova) % getpagesize() == 0,
            "a dmabuf's offset and its iova lie differently in their pages");
    if (!may_register(pd, bytes, access) || !bar1_has_room(bytes))
        return NULL;
    return add_region(
        pd, iova, bytes, access,
        (struct gpu_view){WAY_DMABUF, SIM(cuda_sim_nic_attach_dmabuf)(fd, offset, bytes)});
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    LOCKED;
    object_find(KIND_MR, mr);
    REQUIRE(!work_uses_key(mr->lkey), "a buffer is deregistered before its completion");
    object_remove(KIND_MR, mr);
    struct region *region = (struct region *)region_of_rkey(layer.nic, mr->rkey);
    region->rkey = 0;
    int result = REAL(ibv_dereg_mr, "1.1")(mr);
    struct gpu_view *view = view_of(region);
    if (view->way)
        SIM(cuda_sim_nic_detach)(view->contents);
    free(view->astray);
    *view = (struct gpu_view){0};
    return released(VERB_DEREG_MR, result);
}

bool region_holds(const struct region *region, uint64_t start, uint64_t bytes)
{
    return start >= region->start && bytes <= region->bytes &&
           start - region->start <= region->bytes - bytes;
}

bool strict_is_registered(const void *address)
{
    LOCKED;
    for (size_t i = 0; i < REGIONS_MAX; i++)
        if (layer.nic->regions[i].rkey &&
            region_holds(&layer.nic->regions[i], (uintptr_t)address, 1))
            return true;
    return false;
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
