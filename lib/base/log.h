/* Lines on stderr or in a file, for the whole process. */
#pragma once

#include "base/util.h"

enum log_level { LOG_NONE, LOG_WARN, LOG_VERSION, LOG_INFO, LOG_TRACE };

void log_configure(enum log_level level, int rank);
/* In a file's name, %h is the host's name, %p the process id and %% a %. An empty one is stderr. */
void log_use_file(const char *name);
/* Creates nothing. If it cannot, errno says why. */
bool log_can_write(const char *name);
void log_line(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

#define log_warn(...) log_line(LOG_WARN, __VA_ARGS__)
#define log_info(...) log_line(LOG_INFO, __VA_ARGS__)
#define log_trace(...) log_line(LOG_TRACE, __VA_ARGS__)
