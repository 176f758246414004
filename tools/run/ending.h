/* How the keeper ends its ranks: the signals that it passes on, and its grace periods. */
#pragma once

#include "tools/run/keeper_state.h"

void ending_start_countdown(const struct keeper *keeper, struct countdown *countdown);
/* The signal that is due now, or 0. */
int ending_count_down(const struct keeper *keeper, struct countdown *countdown);
void ending_fail_job(struct keeper *keeper, int exit_code);
/* Whether its ranks are to start anew only because a node comes or goes, and still run unharmed. */
bool ending_awaits_change(const struct round *round);
/* Returns whether any is still withheld. */
bool ending_deliver_withheld_signals(struct keeper *keeper);
void ending_relay(struct keeper *keeper, int number);
void ending_announce(const struct keeper *keeper, const char *signal_name);
void ending_terminate(struct keeper *keeper);
