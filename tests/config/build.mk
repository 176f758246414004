$(BUILD)/tests/config: OWN_LIBS := -Wl,--wrap=read
