$(BUILD)/tests/transport: $(call objects,perf/raw_context.c)
