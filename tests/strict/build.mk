$(BUILD)/tests/strict: $(call objects,perf/raw_context.c perf/windows/verbs.c)
$(BUILD)/tests/strict: | $(if $(HAVE_CUDA),$(SIM))
$(BUILD)/tests/strict: | $(BUILD)/bin/verbena
