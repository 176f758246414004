/* The allocator, against a plain model of its rules. */
#include "mem/bfc.h"

#include "tests/mem/helpers.h"

TestSuite(bfc, .timeout = 120);

/* The rules, on a flat array in address order. */
struct model {
    struct piece {
        uint64_t address, region;
        size_t bytes;
        bool in_use;
    } pieces[4096];
    size_t count, split_cap;
};

static void model_insert(struct model *model, size_t at, struct piece piece)
{
    cr_assert_lt(model->count, COUNT_OF(model->pieces));
    memmove(&model->pieces[at + 1], &model->pieces[at], (model->count++ - at) * sizeof piece);
    model->pieces[at] = piece;
}

static bool model_alloc(struct model *model, size_t bytes, uint64_t *address)
{
    bytes = (bytes + 255) / 256 * 256;
    struct piece *best = NULL;
    for (struct piece *piece = model->pieces; piece < model->pieces + model->count; piece++)
        if (!piece->in_use && piece->bytes >= bytes && (!best || piece->bytes < best->bytes))
            best = piece;
    if (!best)
        return false;
    if (best->bytes >= 2 * bytes || best->bytes - bytes >= model->split_cap) {
        model_insert(model, best - model->pieces + 1,
                     (struct piece){best->address + bytes, best->region, best->bytes - bytes});
        best->bytes = bytes;
    }
    best->in_use = true;
    *address = best->address;
    return true;
}

static void model_coalesce(struct model *model)
{
    struct piece *last = model->pieces;
    for (struct piece *piece = last + 1; piece < model->pieces + model->count; piece++)
        if (!piece->in_use && !last->in_use && piece->region == last->region)
            last->bytes += piece->bytes;
        else
            *++last = *piece;
    model->count = last - model->pieces + 1;
}

static bool totals_agree(const struct model *model, const struct bfc *bfc)
{
    size_t in_use = 0, largest = 0;
    for (size_t i = 0; i < model->count; i++)
        if (model->pieces[i].in_use)
            in_use += model->pieces[i].bytes;
        else
            largest = MAX(largest, model->pieces[i].bytes);
    return bfc->bytes_in_use == in_use && bfc_largest_free(bfc) == largest &&
           bfc->chunk_count == model->count;
}

static bool alloc_agrees(struct model *model, struct bfc *bfc, size_t bytes)
{
    uint64_t expected = 0, got = 0;
    enum bfc_result result = model_alloc(model, bytes, &expected) ? BFC_OK : BFC_NO_FIT;
    return bfc_alloc(bfc, bytes, &got) == result && got == expected;
}

static bool free_agrees(struct model *model, struct bfc *bfc, struct piece *piece, size_t offset)
{
    enum bfc_result result = bfc_free(bfc, piece->address + offset);
    if (!piece->in_use)
        return result == BFC_ALREADY_FREE;
    if (offset)
        return result == BFC_INTERIOR;
    piece->in_use = false;
    model_coalesce(model);
    return result == BFC_OK;
}

static void run_traffic(uint64_t seed, size_t split_cap, size_t region_bytes, unsigned size_bits)
{
    static struct model model;
    model = (struct model){.split_cap = split_cap};
    struct bfc bfc;
    bfc_init(&bfc, split_cap);
    /* The regions touch, and come from the highest down. */
    for (uint64_t region = 5; region--;) {
        assert_ok(bfc_add_region(&bfc, region * region_bytes, region_bytes));
        model_insert(&model, 0, (struct piece){region * region_bytes, region, region_bytes});
    }

    uint64_t state = seed;
    for (int step = 0; step < 8000; step++) {
        struct piece *piece = &model.pieces[random_below(&state, model.count)];
        size_t bytes = 1 + random_below(&state, (size_t)256 << random_below(&state, size_bits));
        size_t offset =
            random_below(&state, 8) ? 0 : random_below(&state, piece->bytes / 128) * 128;
        bool filling = step / 2000 % 2 == 0;
        bool agrees = random_below(&state, 100) < (filling ? 60 : 25)
                          ? alloc_agrees(&model, &bfc, bytes)
                          : free_agrees(&model, &bfc, piece, offset);
        if (!agrees || !totals_agree(&model, &bfc))
            cr_assert_fail("seed %d, step %d", (int)seed, step);
    }

    for (size_t i = 0; i < model.count; i++)
        if (model.pieces[i].in_use)
            bfc_free(&bfc, model.pieces[i].address);
    cr_assert_eq(bfc_idle_bytes(&bfc), 5 * region_bytes);
    free(bfc_take_regions(&bfc));
}

Test(bfc, matches_the_model)
{
    run_traffic(1, BFC_SPLIT_CAP, MIB, 3);  /* many ties */
    run_traffic(2, BFC_SPLIT_CAP, MIB, 12); /* often full */
    run_traffic(3, 256, 16 * MIB, 12);
    run_traffic(4, 10000, 16 * MIB, 14);
    run_traffic(5, BFC_SPLIT_CAP, 2 * GIB, 24); /* past the last bin's start */
}

Test(bfc, bins_start_at_powers_of_two)
{
    for (unsigned bin = 1; bin < 21; bin++) {
        cr_assert_eq(bin_of((size_t)256 << bin), bin);
        cr_assert_eq(bin_of(((size_t)256 << bin) - 256), bin - 1);
    }
    cr_assert_eq(bin_of(100 * GIB), 20);
}

static size_t bytes_taken(size_t region_bytes, size_t request)
{
    struct bfc bfc;
    uint64_t address;
    bfc_init(&bfc, BFC_SPLIT_CAP);
    assert_ok(bfc_add_region(&bfc, 0, region_bytes));
    bfc_alloc(&bfc, request, &address);
    size_t taken = bfc.bytes_in_use;
    free(bfc_take_regions(&bfc));
    return taken;
}

Test(bfc, splits_at_twice_the_request_or_at_the_cap)
{
    cr_assert_eq(bytes_taken(2 * MIB, 1), 256);
    cr_assert_eq(bytes_taken(2 * MIB, MIB), MIB);
    cr_assert_eq(bytes_taken(2 * MIB, MIB + 1), 2 * MIB);
    cr_assert_eq(bytes_taken(512 * MIB, 384 * MIB), 384 * MIB);
    cr_assert_eq(bytes_taken(512 * MIB, 384 * MIB + 1), 512 * MIB);
    cr_assert_eq(bytes_taken(2 * MIB, SIZE_MAX), 0);
}

Test(bfc, removes_only_idle_regions)
{
    struct bfc bfc;
    uint64_t kept, removed;
    bfc_init(&bfc, BFC_SPLIT_CAP);
    assert_ok(bfc_add_region(&bfc, 8 * MIB, MIB));
    assert_ok(bfc_add_region(&bfc, 4 * MIB, 2 * MIB));
    cr_assert_eq(bfc_alloc(&bfc, 1, &kept), BFC_OK);
    cr_assert(bfc_remove_idle_region(&bfc, 0, &removed));
    cr_assert_eq(removed, 4 * MIB);
    cr_assert_not(bfc_remove_idle_region(&bfc, 0, &removed));
    cr_assert_eq(bfc_free(&bfc, 4 * MIB), BFC_FOREIGN);
    cr_assert_eq(bfc_free(&bfc, 9 * MIB), BFC_FOREIGN);
    cr_assert_eq(bfc_free(&bfc, kept), BFC_OK);
    free(bfc_take_regions(&bfc));
}
