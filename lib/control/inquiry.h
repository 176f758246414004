/* The hub's side of an inquiry. Ranks that disagree may wait on different peers and never meet, so
 * the hub asks a group's members for their recent calls. Two that differ end the generation.
 * Otherwise the ranks that asked learn who has not arrived. */
#pragma once

#include "control/coordinator.h"

/* How many calls an answer holds, and the longest text of one. */
#define INQUIRY_CALLS 32
#define CALL_TEXT_MAX 256

void inquiry_open(struct hub *hub, int asker, const Verbena__Inquiry *request);
void inquiry_take_answer(struct hub *hub, int rank, const Verbena__Answer *answer);
/* Gives the next deadline. */
int64_t inquiries_tick(struct hub *hub, int64_t now);
void inquiries_free(struct hub *hub);
