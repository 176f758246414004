COMMAND := $(BUILD)/bin/verbena

all: $(COMMAND)

$(COMMAND): $(call objects,$(call sources,tools) $(filter-out perf/compare/%,$(call sources,perf))) $(INTERNAL)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(LIBS)
