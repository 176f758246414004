/* The lower-case names of the public enums, as settings, flags and messages spell them. */
#pragma once

#include "verbena.h"

#define DTYPE_COUNT (VB_BOOL + 1)
#define OP_COUNT (VB_PREMUL_SUM + 1)
#define ALGO_COUNT (VB_ALGO_HIERARCHICAL + 1)

/* Best first. */
enum transport_kind { TRANSPORT_SHM, TRANSPORT_VERBS, TRANSPORT_TCP, TRANSPORT_COUNT };

/* Each ends in NULL. */
extern const char *const dtype_names[DTYPE_COUNT + 1];
extern const char *const op_names[OP_COUNT + 1];
extern const char *const algo_names[ALGO_COUNT + 1];
extern const char *const transport_names[TRANSPORT_COUNT + 1];

/* The index of a name, in any letter case, or -1. */
int name_find(const char *const *names, const char *name);
