/* A PMPI profiler that counts some calls, among them those that the layer makes for itself. With -DLOOKS_UP it
 * finds the next function by name, as Darshan does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

#ifdef LOOKS_UP
#define NEXT(name) ((__typeof__(&MPI_##name))dlsym(RTLD_NEXT, "PMPI_" #name))
#else
#define NEXT(name) PMPI_##name
#endif
#define COUNTED(name, parameters, ...) \
  static int name;                     \
  int MPI_##name parameters { return name++, NEXT(name)(__VA_ARGS__); }

COUNTED(Init, (int *count, char ***words), count, words)
COUNTED(Comm_dup, (MPI_Comm comm, MPI_Comm *made), comm, made)
COUNTED(Allreduce, (const void *in, void *out, int n, MPI_Datatype type, MPI_Op op, MPI_Comm comm), in, out, n, type, op, comm)
COUNTED(Iallreduce, (const void *in, void *out, int n, MPI_Datatype type, MPI_Op op, MPI_Comm comm, MPI_Request *made),
        in, out, n, type, op, comm, made)
COUNTED(Wait, (MPI_Request *request, MPI_Status *status), request, status)
COUNTED(Test, (MPI_Request *request, int *flag, MPI_Status *status), request, flag, status)
COUNTED(Bcast, (void *data, int n, MPI_Datatype type, int root, MPI_Comm comm), data, n, type, root, comm)

int MPI_Finalize(void) {
  printf("profiled %d %d %d %d %d, and %d others\n", Init, Comm_dup, Allreduce, Iallreduce, Wait, Test + Bcast);
  return NEXT(Finalize)();
}
