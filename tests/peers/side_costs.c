/* What a layer could slow beside collectives: messages to a rank that waits in one, and new communicators. */
#include <mpi.h>
#include <stdio.h>

enum { SENDS = 1000, COMMUNICATORS = 200, ROUNDS = 9 };

static double sends_us(int rank) {
  static MPI_Request requests[SENDS];
  static int values[SENDS];
  for (int i = 0; rank && i < SENDS; i++) MPI_Irecv(&values[i], 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &requests[i]);
  MPI_Barrier(MPI_COMM_WORLD);
  double since = MPI_Wtime();
  for (int i = 0; !rank && i < SENDS; i++) MPI_Ssend(&i, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
  double time = MPI_Wtime() - since;
  MPI_Barrier(MPI_COMM_WORLD);
  for (int i = 0; rank && i < SENDS; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
  return 1e6 * time;
}

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  sends_us(rank);
  double sending = 0;
  for (int round = 0; round < ROUNDS; round++) sending += sends_us(rank) / ROUNDS;
  double since = MPI_Wtime();
  for (int i = 0; i < COMMUNICATORS; i++) {
    MPI_Comm copy;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    MPI_Comm_free(&copy);
  }
  if (!rank) printf("{\"time_us\": %.1f, \"dup_us\": %.2f}\n", sending, 1e6 * (MPI_Wtime() - since) / COMMUNICATORS);
  return MPI_Finalize();
}
