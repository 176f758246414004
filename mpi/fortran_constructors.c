/* Fortran's MPI_Init, and constructors and destructors of communicators. The layer needs only the
 * handles, so MPI's own subroutines run, and read the arguments. */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

#include "communicators.h"
#include "fortran.h"

#ifdef OPEN_MPI
#define SYMBOL(name) "mpi_" #name "_"
#else
#define SYMBOL(name) "mpi_" #name "_f08_"
#endif

/* As dlsym with RTLD_NEXT, but it also looks in libraries that were loaded with RTLD_LOCAL, as
 * Python loads an extension that is written in Fortran. */
static void *find_next(const char *symbol, void *own)
{
    Dl_info info;
    struct link_map *library;
    void *found = dlsym(RTLD_NEXT, symbol);
    if (!found && dladdr1(own, &info, (void **)&library, RTLD_DL_LINKMAP))
        while ((!found || found == own) && (library = library->l_next)) {
            void *handle = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
            found = handle ? dlsym(handle, symbol) : NULL;
            if (handle)
                dlclose(handle);
        }
    if (found && found != own)
        return found;
    fprintf(stderr,
            "verbena: MPI's own %s is not loaded; link MPI's Fortran library as a shared one\n",
            symbol);
    exit(EXIT_FAILURE);
}

/* Declares `real`, which is MPI's own subroutine of that symbol. */
#define FIND_REAL(function, symbol)                                                                \
    static __typeof__(function) *_Atomic real;                                                     \
    if (!real)                                                                                     \
    real = find_next(symbol, function)

#define INIT(symbol, parameters, arguments)                                                        \
    static void fortran_##symbol(LIST parameters)                                                  \
    {                                                                                              \
        layer_check_mpi();                                                                         \
        FIND_REAL(fortran_##symbol, #symbol);                                                      \
        MPI_Fint code;                                                                             \
        real(LIST arguments);                                                                      \
        if (code == MPI_SUCCESS)                                                                   \
            layer_start();                                                                         \
        give_code(error, code);                                                                    \
    }                                                                                              \
    EXPORT_AS(fortran_##symbol, symbol)

/* Defined in all bindings, even where MPI's own would call C's. Otherwise a program of the other
 * kind of MPI would go past the check, and a linker with --as-needed would drop the layer. */
#define INITS(suffix)                                                                              \
    INIT(mpi_init##suffix, (MPI_Fint * error), (&code));                                           \
    INIT(mpi_init_thread##suffix, (const MPI_Fint *required, MPI_Fint *provided, MPI_Fint *error), \
         (required, provided, &code))

INITS(_);
INITS(_f08_);

/* The lists have what is between the parent and the new communicator. */
#define CONSTRUCTOR(name, parameters, arguments)                                                   \
    SUBROUTINE(name, const MPI_Fint *parent, LIST parameters, MPI_Fint *made)                      \
    {                                                                                              \
        FIND_REAL(fortran_##name, SYMBOL(name));                                                   \
        MPI_Comm from = PMPI_Comm_f2c(*parent); /* `made` may be the same variable */              \
        MPI_Fint code;                                                                             \
        communicator_expect();                                                                     \
        real(parent, LIST arguments, made, &code);                                                 \
        MPI_Comm comm = code == MPI_SUCCESS ? PMPI_Comm_f2c(*made) : MPI_COMM_NULL;                \
        give_code(error, communicator_adopt(code, from, &comm));                                   \
    }

CONSTRUCTOR(comm_split, (void *color, void *key), (color, key))
CONSTRUCTOR(comm_split_type, (void *type, void *key, void *info), (type, key, info))
CONSTRUCTOR(comm_create, (void *group), (group))
CONSTRUCTOR(comm_create_group, (void *group, void *tag), (group, tag))
CONSTRUCTOR(intercomm_merge, (void *high), (high))
CONSTRUCTOR(cart_create, (void *count, void *sizes, void *periods, void *reorder),
            (count, sizes, periods, reorder))
CONSTRUCTOR(cart_sub, (void *kept), (kept))
CONSTRUCTOR(graph_create, (void *count, void *index, void *edges, void *reorder),
            (count, index, edges, reorder))
CONSTRUCTOR(dist_graph_create,
            (void *count, void *sources, void *degrees, void *targets, void *weights, void *info,
             void *reorder),
            (count, sources, degrees, targets, weights, info, reorder))
CONSTRUCTOR(dist_graph_create_adjacent,
            (void *in_degree, void *sources, void *source_weights, void *out_degree, void *targets,
             void *target_weights, void *info, void *reorder),
            (in_degree, sources, source_weights, out_degree, targets, target_weights, info,
             reorder))

#define DESTRUCTOR(name)                                                                           \
    SUBROUTINE(name, MPI_Fint *comm)                                                               \
    {                                                                                              \
        FIND_REAL(fortran_##name, SYMBOL(name));                                                   \
        MPI_Fint code;                                                                             \
        communicator_disown(PMPI_Comm_f2c(*comm) ?: MPI_COMM_NULL);                                \
        real(comm, &code);                                                                         \
        give_code(error, code);                                                                    \
    }

DESTRUCTOR(comm_free)
DESTRUCTOR(comm_disconnect)
