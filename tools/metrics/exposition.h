/* Ranks' metrics in Prometheus's text format, version 0.0.4. */
#pragma once

#include <stdio.h>

#include "stats/metrics_page.h"

#define EXPOSITION_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

void exposition_write(FILE *stream, const struct metrics_page *pages, size_t count);
