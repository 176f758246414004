/* What the keeper shares with other nodes: the launchers' meeting, and PyTorch's store. */
#pragma once

#include "tools/run/keeper_state.h"

/* After the meeting has ended this node's round. */
void nodes_follow_meeting(struct keeper *keeper);
/* Returns whether the ranks are to start. */
bool nodes_await_place(struct keeper *keeper, int restart_cause);
vb_status nodes_open_store(struct keeper *keeper);
/* Other nodes' ranks may still need it after this node's have ended well. */
void nodes_close_store(struct keeper *keeper);
