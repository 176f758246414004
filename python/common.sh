# shellcheck shell=bash
# Sourced from the repository's root by the scripts that test and measure the backend.

scripts/setup build g++:c++
prefix=$(python/environment)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH=$work/site PYTHONDONTWRITEBYTECODE=1 OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
# PyTorch's store asks DNS for the name of each client, even on loopback, and a lost query takes 5 s.
export RES_OPTIONS=attempts:0

# install_package WHAT: as a user would, but into $PYTHONPATH.
install_package() {
    rm -rf "$PYTHONPATH"
    "$prefix/bin/python" -m pip install --quiet --no-build-isolation --no-deps --no-index \
        --no-cache-dir --root-user-action ignore --target "$PYTHONPATH" "$1"
}

# install_built_package: the same for ./python, with the library and the command of $BUILD.
install_built_package() {
    make -s -j"$(nproc)" BUILD="${BUILD:-build}" all
    LIBVERBENA_A=$(realpath "${BUILD:-build}/lib/libverbena.a") install_package ./python
}

# On loopback and a free port. The number of ranks comes next.
# shellcheck disable=SC2034
torchrun=("$prefix/bin/torchrun" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0
    --local-addr 127.0.0.1 --nproc-per-node)
