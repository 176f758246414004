# Each folder under tests/ that has *_test.c files becomes one Criterion program. It also links the
# folder's other sources, and what it uses of tests/support.

TEST_SUITES := $(sort $(patsubst tests/%/,%,$(dir $(wildcard tests/*/*_test.c))))
# These need a CUDA toolkit to build, and a driver to run: LD_LIBRARY_PATH=$(BUILD)/sim, or a real one.
GPU_SUITES := gpu gpu_kernels gpu_tools sim_driver
TEST_SUITES := $(filter-out $(if $(HAVE_CUDA),,$(GPU_SUITES)),$(TEST_SUITES))
TEST_SUPPORT := $(BUILD)/obj/tests/support.a
TEST_TSAN := $(if $(findstring thread,$(SANITIZE)),$(call objects,tests/support/criterion_tsan.c))
TEST_HOOKS := $(call objects,tests/support/criterion_diff.c tests/support/late_executor.c) $(TEST_TSAN)
TEST_STAND_IN := $(BUILD)/tests/for-ranks
CRITERION = $(realpath $(shell $(CC) -print-file-name=libcriterion.so))

.PHONY: tests
tests: $(TEST_SUITES:%=$(BUILD)/tests/%)

$(TEST_SUPPORT): $(call objects,$(call sources,tests/support))
	@mkdir -p $(@D)
	rm -f $@ && $(AR) rcs $@ $^

$(TEST_TSAN): OWN_FLAGS := -DSTEER_CRITERION
# The reference arithmetic is not under test, and is much of a sanitized sweep's time.
$(call objects,tests/support/elements.c): OWN_FLAGS := -O2 -fno-sanitize=all

# Loading Criterion and its twenty libraries would be most of a short rank's life, and ranks never
# call it. They get a library that has only its names.
$(TEST_STAND_IN)/made:
	@mkdir -p $(@D)
	nm -DS --defined-only $(CRITERION) | awk 'NF == 4 {print "char " $$4 "[0x" $$2 "];"}' | \
		$(CC) -w -shared -x c - -o $(@D)/$$(objdump -p $(CRITERION) | awk '/SONAME/ {print $$2}')
	touch $@

define test_suite
$(BUILD)/tests/$(1): $(call objects,$(wildcard tests/$(1)/*.c)) $(TEST_HOOKS) $(TEST_SUPPORT) \
		$(INTERNAL) | $(TEST_STAND_IN)/made
	@mkdir -p $$(@D)
	$$(LINK) -o $$@ $$(filter %.o,$$^) $(TEST_SUPPORT) $(INTERNAL) $$(OWN_LIBS) $(LIBS) \
		-Wl,--wrap=executor_create -lcriterion
endef
$(foreach suite,$(TEST_SUITES),$(eval $(call test_suite,$(suite))))

$(GPU_SUITES:%=$(BUILD)/tests/%): | $(BUILD)/sim/libcuda.so.1
$(BUILD)/tests/mem: OWN_LIBS := -Wl,--wrap=mmap

# For scripts/fuzz-config.
$(BUILD)/config-fuzzer: $(call objects,tests/config/fuzz_target.c) $(INTERNAL)
	$(LINK) -fsanitize=fuzzer -o $@ $^ $(LIBS)
