/* A blocking and a non-blocking sum, each checked. */
#include <mpi.h>

#define COUNT 300000
static int values[COUNT];

int main(int argc, char **argv) {
  int rank, size, wrong = 0;
  MPI_Request request;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (int i = 0; i < COUNT; i++) values[i] = i + rank;
  MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  for (int i = 0; i < COUNT; i++) wrong += values[i] != size * (i + size - 1);
  MPI_Finalize();
  return wrong > 0 || size < 2;
}
