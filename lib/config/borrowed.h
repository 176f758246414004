/* Where a setting is unset, it borrows the value of NCCL's or Gloo's variable of the same meaning.
 * Nobody set that for Verbena, so it never fails a job: if it cannot be used, it is passed over
 * with a warning. */
#pragma once

#include "config/overrides.h"

struct borrowed_variable {
    const char *theirs, *ours;
    /* Writes the value as our setting takes it, or nothing if it asks for our default. */
    vb_status (*translate)(struct span value, char text[SETTING_TEXT_MAX]);
};
/* Of several for one setting, the first that gives a usable value counts. */
extern const struct borrowed_variable borrowed_variables[];
extern const size_t borrowed_variable_count;

/* What was passed over. Its warnings wait for the log, whose settings may be borrowed too. */
struct borrowing;
/* For settings that are otherwise complete. It adds what it takes to the layers too. */
vb_status borrowed_apply(vb_config *layers, struct settings *settings, struct borrowing **outcome);
/* Warns, and frees it. It may be NULL. */
void borrowed_finish(struct borrowing *work);

/* Warns that it is passed over, unless this process has said so of that variable and value. */
void borrowed_warn(const char *variable, const char *value, const char *reason);
