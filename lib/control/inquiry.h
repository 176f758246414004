/* The hub's side of an inquiry. Ranks that disagree may wait on different peers and never meet, so
 * the hub asks a group's members for their recent calls. Two that differ end the generation.
 * Otherwise the ranks that asked learn who has not arrived. */
#pragma once

#include "control/coordinator.h"

void inquiry_open(struct coordinator *coordinator, int asker, const Verbena__Inquiry *request);
void inquiry_take_answer(struct coordinator *coordinator, int rank, const Verbena__Answer *answer);
void inquiries_free(struct coordinator *coordinator);
