/* Copies the rails' totals and states from the transport to those who show them. */
#pragma once

#include "session/routes.h"

/* With the engine's lock held: to the live metrics, and to the step statistics if those are being
 * recorded. It gives the number of rails. */
int rail_metrics_update(const struct routes *routes);
