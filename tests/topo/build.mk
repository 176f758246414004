$(BUILD)/tests/topo: OWN_LIBS := -Wl,--wrap=sched_getaffinity
