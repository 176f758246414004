$(BUILD)/tests/stats: $(call objects,tests/tools/shell.c tests/perf/command.c) | $(BUILD)/bin/verbena
