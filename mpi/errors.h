/* Verbena's errors, as MPI's codes. */
#pragma once

#include "layer.h"

/* A code of that class. MPI_Error_string gives the text, until the class's next error. */
int error_make(int class, const char *text);
/* The same for a call of Verbena's that has just failed on this thread. */
int error_from_verbena(vb_status status);
/* Calls the communicator's handler, and gives the code if that returns. */
int error_raise(MPI_Comm comm, int code);

bool errors_have_occurred(void);
/* For what no handler can be told. */
void error_print(const char *text);
