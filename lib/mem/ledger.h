/* The allocator, as the user's memory needs it: with a label on each chunk, with totals, and with
 * freed chunks held back. Like the allocator, which must be tagged, it takes no lock. */
#pragma once

#include "mem/bfc.h"
#include "mem/options.h"

typedef uint32_t label_id; /* an index into the labels; 0 is none */

struct label {
    uint64_t address;
    size_t bytes, requested_bytes;
    uint64_t action; /* the count of allocations and frees, with this allocation */
    uint64_t step;
    bool named;

    /* A held chunk has been freed, but is still in use for the allocator. */
    label_id next_held;
    uint64_t freed_at_count; /* 0 unless it is held */
    uint64_t awaited_work;
};

/* Zeroed, it is empty. */
struct ledger {
    struct label *labels;
    char (*names)[POOL_NAME_MAX]; /* apart, since most are never touched */
    label_id *spares;
    label_id capacity, ever_used, spare_count;
    /* A freed label waits here while the CPU fetches it, or its next use would stall. */
    label_id warming[8];
    unsigned next_warming;

    label_id first_held, last_held;
    uint64_t step, actions, allocations, total_bytes;
    size_t bytes_in_use, peak_bytes_in_use, largest_allocation;

    void (*observer)(void *context, int64_t bytes);
    void *observer_context;

    size_t history[POOL_HISTORY]; /* bytes in use after an action, at its count modulo this */
};

void ledger_clear(struct ledger *ledger);

/* The name may be NULL. */
enum bfc_result ledger_alloc(struct ledger *ledger, struct bfc *bfc, size_t bytes, const char *name,
                             uint64_t *address);
/* Unless `awaited_work` is 0, the chunk is held until ledger_release gets that far. */
enum bfc_result ledger_free(struct ledger *ledger, struct bfc *bfc, uint64_t address,
                            uint64_t awaited_work);
void ledger_release(struct ledger *ledger, struct bfc *bfc, uint64_t ended_work);

/* The label of the chunk around an address, in use or held; or NULL. */
const struct label *ledger_find(const struct ledger *ledger, const struct bfc *bfc,
                                uint64_t address);
const char *ledger_name(const struct ledger *ledger, const struct label *label);
