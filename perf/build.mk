# tools/build.mk links perf/ into the command. The tests run that, and also call perf/ directly.
PERF_TESTED := $(filter-out tools/main.c perf/compare/%,$(call sources,perf tools)) tests/tools/shell.c
$(BUILD)/tests/perf: $(call objects,$(PERF_TESTED)) | $(BUILD)/bin/verbena
$(BUILD)/tests/perf: OWN_LIBS := $(shell pkg-config --libs jansson)

# What scripts/costs, compare-links, recovery and scale run as ranks.
$(BUILD)/compare/%: perf/compare/%.c perf/compare/program.h $(BUILD)/lib/libverbena.so
	@mkdir -p $(@D)
	$(CC) -D_GNU_SOURCE -I. -Ilib $(EXAMPLE_BUILD)

$(BUILD)/compare/recovery: $(call objects,perf/compare/recovery.c tools/command.c $(call sources,tools/cuda)) $(INTERNAL)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(LIBS)

$(BUILD)/compare/reduction: $(call objects,perf/compare/reduction.c perf/percentile.c) $(INTERNAL)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(LIBS)
