# etcd needs libcurl's headers. The library itself is loaded at run time, by the jobs that use etcd.
ifeq ($(shell pkg-config --exists libcurl && echo yes),yes)
PREPROCESS += -DHAVE_LIBCURL $(shell pkg-config --cflags libcurl)
endif
