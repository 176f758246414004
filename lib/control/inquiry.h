/* The coordinator's side of an inquiry. Ranks that make different calls may wait on different
 * peers, and so never get a message that shows the mismatch. When a rank has waited for long, the
 * coordinator therefore asks the group's members for their call histories. Two that differ end the
 * generation. Otherwise the ranks that asked learn who has not made the call yet. */
#pragma once

#include "control/coordinator.h"

void inquiry_open(struct coordinator *coordinator, int asker, const Verbena__Inquiry *request);
void inquiry_take_answer(struct coordinator *coordinator, int rank, const Verbena__Answer *answer);
void inquiries_free(struct coordinator *coordinator);
