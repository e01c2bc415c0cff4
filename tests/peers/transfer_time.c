/* A preloaded profiler that times a program's blocking collectives apart from its waiting for the slower rank: a barrier,
 * which is not timed, comes before each. It prints the mean of the ranks at MPI_Finalize.
 *
 * Open MPI's Fortran bindings call PMPI_, so it stands in front of both names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

#define NEXT(name) ({ static __typeof__(P##name) *next; next ? next : (next = dlsym(RTLD_NEXT, "P" #name)); })

static double seconds;

#define TIMED(name, parameters, ...) \
  int P##name parameters { \
    NEXT(MPI_Barrier)(comm); \
    double since = MPI_Wtime(); \
    int code = NEXT(name)(__VA_ARGS__, comm); \
    seconds += MPI_Wtime() - since; \
    return code; \
  } \
  __typeof__(P##name) name __attribute__((alias("P" #name)));

typedef const void *In;
typedef const int *List;
typedef MPI_Datatype Type;

TIMED(MPI_Allreduce, (In in, void *out, int n, Type type, MPI_Op op, MPI_Comm comm), in, out, n, type, op)
TIMED(MPI_Reduce, (In in, void *out, int n, Type type, MPI_Op op, int root, MPI_Comm comm), in, out, n, type, op, root)
TIMED(MPI_Bcast, (void *data, int n, Type type, int root, MPI_Comm comm), data, n, type, root)
TIMED(MPI_Allgather, (In in, int n, Type a, void *out, int m, Type b, MPI_Comm comm), in, n, a, out, m, b)
TIMED(MPI_Alltoall, (In in, int n, Type a, void *out, int m, Type b, MPI_Comm comm), in, n, a, out, m, b)
TIMED(MPI_Allgatherv, (In in, int n, Type a, void *out, List m, List to, Type b, MPI_Comm comm), in, n, a, out, m, to, b)
TIMED(MPI_Alltoallv, (In in, List n, List from, Type a, void *out, List m, List to, Type b, MPI_Comm comm),
      in, n, from, a, out, m, to, b)

int PMPI_Finalize(void) {
  int rank, ranks;
  double all;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  NEXT(MPI_Allreduce)(&seconds, &all, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (!rank) fprintf(stderr, "transfer_time: %.0f us\n", 1e6 * all / ranks);
  return NEXT(MPI_Finalize)();
}
__typeof__(PMPI_Finalize) MPI_Finalize __attribute__((alias("PMPI_Finalize")));
