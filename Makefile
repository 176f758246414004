# make            the libraries, the command, the man pages and the examples, in build/
# make install    under PREFIX (and DESTDIR); docs/install.md has uninstall and dist too
# make mpi        the MPI layer, for the MPI of MPICC; docs/mpi.md
# make tests      the test programs; scripts/check runs them
#
# SANITIZE=address,undefined or SANITIZE=thread builds with those; give each its own BUILD folder.
# WERROR=1 makes warnings errors. NVCC= builds without GPU support.

BUILD ?= build
# A sanitizer's report needs only line numbers, and -O2 would double the time to compile.
CFLAGS ?= $(if $(SANITIZE),-O1 -g1,-O2 -g)
OBJCOPY ?= objcopy

VERSION := $(shell sed -n 's/.*define VB_VERSION "\(.*\)"/\1/p' include/verbena.h)
SONAME := libverbena.so.0
PACKAGES := libibverbs libprotobuf-c hwloc numa jansson libsodium

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wundef \
	-Wno-unused-parameter -Wno-missing-field-initializers $(if $(WERROR),-Werror)
SANITIZER := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
PREPROCESS := -std=gnu11 -D_GNU_SOURCE -Iinclude -Ilib -I. -I$(BUILD)/gen \
	$(shell pkg-config --cflags $(PACKAGES)) $(CPPFLAGS)
# Without contraction, a reduction has the same bits on every CPU. Without this folder's name, an
# object is the same in every checkout.
COMPILE = $(CC) $(PREPROCESS) $(WARNINGS) -fPIC -fvisibility=hidden -ffp-contract=off -pthread \
	-fdebug-prefix-map="$$PWD"=. $(SANITIZER) $(CFLAGS) $(OWN_FLAGS) -MMD -MP
LINK = $(CC) -pthread $(SANITIZER) $(CFLAGS) $(LDFLAGS)
LIBS := $(shell pkg-config --libs $(PACKAGES)) -lm

sources = $(filter-out $(LEFT_OUT),$(sort $(shell find $(1) -name '*.c' 2>/dev/null)))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))

# What this machine has decides which sources there are.
include lib/gpu/toolkit.mk

PROTO_SOURCES := $(patsubst %.proto,$(BUILD)/gen/%.pb-c.c,$(sort $(shell find proto -name '*.proto')))
PROTO_HEADERS := $(PROTO_SOURCES:.c=.h)
LIB_OBJECTS := $(call objects,$(call sources,lib)) $(PROTO_SOURCES:.c=.o) $(PTX_OBJECT)
# The command and the tests also call what the libraries hide.
INTERNAL := $(BUILD)/obj/internal.a

# Every public call must work on a thread with a 32 KiB stack. A sanitizer pads each frame.
$(LIB_OBJECTS): WARNINGS += -Wvla -Walloca $(if $(SANITIZE),,-Wframe-larger-than=8192)

.PHONY: all clean headers print-flags
.SECONDARY:
.DELETE_ON_ERROR:

all: $(BUILD)/lib/libverbena.so $(BUILD)/lib/libverbena.a

$(BUILD)/gen/%.pb-c.c $(BUILD)/gen/%.pb-c.h: %.proto
	@mkdir -p $(BUILD)/gen
	protoc-c --c_out=$(BUILD)/gen $<

$(BUILD)/gen/%.o: $(BUILD)/gen/%.c | $(PROTO_HEADERS)
	$(COMPILE) -c $< -o $@

$(BUILD)/obj/%.o: %.c $(TOOLKIT_RECORD) | $(PROTO_HEADERS)
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

$(INTERNAL): $(LIB_OBJECTS)
	rm -f $@ && $(AR) rcs $@ $^

$(BUILD)/lib/$(SONAME): $(LIB_OBJECTS) lib/verbena.map
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(SONAME),--version-script=lib/verbena.map -o $@ $(LIB_OBJECTS) $(LIBS)

$(BUILD)/lib/libverbena.so: $(BUILD)/lib/$(SONAME)
	ln -sf $(SONAME) $@

# One object with only vb_* global, so that no inner name can clash with the application's.
$(BUILD)/lib/libverbena.a: $(LIB_OBJECTS)
	@mkdir -p $(@D)
	$(CC) -r -nostdlib -o $(BUILD)/obj/verbena.o $^
	$(OBJCOPY) --wildcard --keep-global-symbol='vb_*' $(BUILD)/obj/verbena.o
	rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/verbena.o

include $(wildcard lib/*/build.mk */build.mk tests/*/build.mk)

# What the linters need.
headers: $(PROTO_HEADERS)
print-flags:
	@echo $(PREPROCESS)

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj $(BUILD)/gen -name '*.d' 2>/dev/null)
