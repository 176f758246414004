# tools/build.mk links perf/ into the command. The tests run that, and also call perf/ directly.
PERF_TESTED := $(filter-out tools/main.c,$(wildcard perf/*.c) $(call sources,tools)) tests/tools/shell.c
$(BUILD)/tests/perf: $(call objects,$(PERF_TESTED)) | $(BUILD)/bin/verbena
$(BUILD)/tests/perf: OWN_LIBS := $(shell pkg-config --libs jansson)

# What scripts/recovery and scripts/scale run as ranks.
$(BUILD)/compare/recovery $(BUILD)/compare/scale: $(BUILD)/compare/%: perf/compare/%.c $(BUILD)/lib/libverbena.so
	@mkdir -p $(@D)
	$(CC) -D_GNU_SOURCE -Ilib $(EXAMPLE_BUILD)
