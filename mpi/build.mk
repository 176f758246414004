# make mpi MPICC=PATH   the MPI layer, for the MPI of that compiler wrapper. docs/mpi.md describes it.
#
# MPI_LAYER is where it goes, for those who keep one for each MPI.

MPICC ?= mpicc
MPI_LAYER ?= $(BUILD)/lib/libverbena-mpi.so
MPI_SOURCES := $(sort $(wildcard mpi/*.c))
MPI_RECORD := $(dir $(MPI_LAYER)).$(notdir $(MPI_LAYER)).mpicc

# A wrapper may name a compiler that is not installed, as conda-forge's do.
MPI_WRAPPER = OMPI_CC='$(CC)' MPICH_CC='$(CC)' I_MPI_CC='$(CC)' $(MPICC)
# The layer is also preloaded into mpirun and into shells, which have not loaded MPI themselves. And
# an MPI may bring its own libibverbs or hwloc, which Verbena's must not displace. So this is a
# DT_RPATH, which unlike a DT_RUNPATH holds for what libverbena needs too.
MPI_RUN_PATH = $(patsubst -L%,-Wl$(comma)-rpath$(comma)%,$(filter -L%,$(shell $(MPI_WRAPPER) -show)))
comma := ,

.PHONY: mpi mpi-always
mpi: $(MPI_LAYER)

# It changes when MPICC does, or comes to mean another MPI.
$(MPI_RECORD): mpi-always
	@command -v $(firstword $(MPICC)) >/dev/null || \
		{ echo "make mpi: there is no $(MPICC); name MPI's C compiler with MPICC=PATH" >&2; exit 2; }
	@mkdir -p $(@D)
	@now=$$(echo '$(MPICC)'; $(MPI_WRAPPER) -show 2>&1); \
		[ "$$now" = "$$(cat $@ 2>/dev/null)" ] || echo "$$now" >$@

# It sees only the public header. Inlining across its files keeps a small call short.
$(MPI_LAYER): $(MPI_SOURCES) $(wildcard mpi/*.h) mpi/build.mk include/verbena.h $(MPI_RECORD) \
		| $(BUILD)/lib/libverbena.so
	$(MPI_WRAPPER) -std=gnu11 -D_GNU_SOURCE -Iinclude $(CPPFLAGS) $(WARNINGS) -fPIC \
		-fvisibility=hidden -fno-plt -flto=auto -pthread $(SANITIZER) $(CFLAGS) $(LDFLAGS) -shared -o $@ \
		$(MPI_SOURCES) -Wl,-soname,libverbena-mpi.so,-z,defs \
		$(MPI_RUN_PATH) -Wl,-rpath,'$$ORIGIN',--disable-new-dtags $(BUILD)/lib/libverbena.so -ldl -lm
