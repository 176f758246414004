# shellcheck shell=bash
# What the MPI layer's tests and its benchmark share.
# shellcheck source=tests/support/script.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/script.sh"

# Every MPI sends only on loopback, and may run as root in a container. With no agent for other hosts,
# Open MPI does not ask for ssh.
export VERBENA_SOCKET_IFNAME='=lo' UCX_NET_DEVICES=lo FI_TCP_IFACE=lo HYDRA_IFACE=lo
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_plm_rsh_agent=false
export OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
export OMPI_CC=cc MPICH_CC=cc OMPI_FC=gfortran MPICH_FC=gfortran

# find_mpi NAME: sets $prefix, and the $suffix of its programs.
find_mpi() {
    suffix=
    case $1 in
    openmpi4) prefix=/usr suffix=.openmpi ;;
    openmpi5) prefix=$(scripts/conda-env openmpi openmpi=5 ucc) ;;
    openmpi5+mpi4py) prefix=$(scripts/conda-env mpi4py-openmpi openmpi=5 mpi4py numpy) ;;
    mpich4) prefix=$(scripts/conda-env mpich4 mpich=4.3) ;;
    mpich5) prefix=$(scripts/conda-env mpich mpich=5) ;;
    mvapich) prefix=$(scripts/conda-env osu mvapich) ;;
    *) fail "$1 is none of openmpi4, openmpi5, mpich4, mpich5 and mvapich" ;;
    esac
}

# use_mpi NAME: builds the layer for that MPI. It sets $layer, the MPI's $prefix and programs, and
# $built, which is a folder for what is built against it.
use_mpi() {
    find_mpi "$1"
    mpi=$1
    mpicc=$prefix/bin/mpicc$suffix mpifort=$prefix/bin/mpifort$suffix mpiexec=$prefix/bin/mpiexec$suffix
    built=$(realpath -m "$BUILD/mpi/$mpi")
    layer=$built/libverbena-mpi.so
    link_flags=("-Wl,-rpath,$prefix/lib")
    # All are built in one place, so a layer that is not made anew for another MPICC fails its tests.
    make -s BUILD="$BUILD" WERROR=1 MPICC="$mpicc" MPI_LAYER="$BUILD/mpi/libverbena-mpi.so" mpi
    install -D "$BUILD/mpi/libverbena-mpi.so" "$layer"
    ln -sf ../../lib/libverbena.so.0 "$built"
    build nap.so tests/mpi/nap.c -shared -fPIC
}

# build PROGRAM SOURCE FLAG...: in $built, unless it is up to date. The source may be a folder.
build() {
    local sources=("$2") compiler=("$mpicc" -O2 -g -D_GNU_SOURCE -Wall -Werror -pthread)
    [[ $2 != *.F90 ]] || compiler=("$mpifort" -w -fallow-argument-mismatch)
    [[ ! -d $2 ]] || sources=("$2"/*.c)
    [[ -f $built/$1 && -z $(find "$2" -newer "$built/$1") ]] ||
        "${compiler[@]}" -o "$built/$1" "${sources[@]}" "${@:3}" "${link_flags[@]}"
}

# lend_osu PROGRAM: sets $osu to the words, for env, that run one of OSU's collective benchmarks. A
# copy has lost its path to MVAPICH's library, whose name this MPI's then gets. Open MPI needs its
# calls translated, so there the copy calls XPI_Init and so on.
lend_osu() {
    local library=$prefix/lib/libmpi.so
    cp "$(scripts/conda-env osu mvapich)/libexec/osu-micro-benchmarks/mpi/collective/$1" "$built"
    if [[ $mpi == openmpi* ]]; then
        perl -0777 -pi -e 's/\0MPI_(?=[A-Z][a-z])/\0XPI_/g' "$built/$1"
        build osu_on_openmpi.so perf/compare/osu_on_openmpi.c -shared -fPIC -fno-plt
        library=$built/osu_on_openmpi.so
    fi
    mkdir -p "$built/osu"
    ln -sf "$library" "$built/osu/libmpi.so.0"
    # shellcheck disable=SC2034
    osu=("LD_LIBRARY_PATH=$prefix/lib:$built/osu" "$built/$1")
}

# launch RANKS [NAME=VALUE...] COMMAND...: for tests, whose ranks may have to share cores.
launch() {
    local ranks=$1 options=() settings=(VERBENA_SPIN_US=20) preload=$built/nap.so
    shift
    # Some of both MPIs' own algorithms hang where ranks describe the same bytes with different datatypes.
    settings+=(MPIR_CVAR_ALLGATHERV_INTRA_ALGORITHM=brucks MPIR_CVAR_IALLGATHERV_INTRA_ALGORITHM=sched_brucks)
    [[ $mpi != openmpi* ]] ||
        options=(--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1
            --mca coll "basic,libnbc,self,inter")
    for (( ; $#; )); do
        [[ $1 == *=* ]] || break
        if [[ $1 == LD_PRELOAD=* ]]; then preload+=" ${1#*=}"; else settings+=("$1"); fi
        shift
    done
    timeout -k 5 "${seconds:-120}" "$mpiexec" "${options[@]}" -n "$ranks" \
        env LD_PRELOAD="$preload" "${settings[@]}" "$@" </dev/null
}

# carried RANKS [NAME=VALUE...] COMMAND...: with the layer carrying all that it can. Its summary,
# and all else that goes to stderr, is left in $log.
carried() {
    launch "$1" LD_PRELOAD="$layer" VERBENA_MPI_CARRY_ALL=1 VERBENA_MPI_SUMMARY=1 "${@:2}" 2>"$log" ||
        fail "on $mpi, ${*:2} failed: $(<"$log")"
}

# logged PATTERN...
logged() {
    local pattern
    for pattern; do
        grep -qE -- "$pattern" "$log" || fail "on $mpi, '$pattern' is missing from: $(<"$log")"
    done
}

folder=$(mktemp -d)
log=$folder/log
trap 'wait; rm -rf "$folder"' EXIT
