/* Spends its time in MPI in the one way that its argument names. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 1 << 20, STEPS = 20, LATE_US = 30000 };

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double *values = calloc(LARGE, sizeof *values);
    for (int step = 0; step < STEPS; step++) {
        MPI_Request request;
        if (!strcmp(argv[1], "sums")) {
            MPI_Allreduce(MPI_IN_PLACE, values, LARGE, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
            continue;
        }
        if (!strcmp(argv[1], "dot_products")) {
            for (int call = 0; call < 5; call++) MPI_Allreduce(MPI_IN_PLACE, values, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
            continue;
        }
        if (!strcmp(argv[1], "pivots")) {
            for (int call = 0; call < 2000; call++) MPI_Bcast(values, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
            continue;
        }
        if (!strcmp(argv[1], "buckets")) {
            MPI_Request buckets[4];
            for (int k = 0; k < 4; k++)
                MPI_Iallreduce(MPI_IN_PLACE, values + k * LARGE / 4, LARGE / 4, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &buckets[k]);
            usleep(1000);
            for (int k = 0; k < 4; k++) MPI_Wait(&buckets[k], MPI_STATUS_IGNORE);
            continue;
        }
        if (step % 2 == rank) usleep(LATE_US);
        if (!strcmp(argv[1], "turns")) {
            MPI_Allreduce(MPI_IN_PLACE, values, 1000, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        } else if (!strcmp(argv[1], "posted_turns")) {
            MPI_Iallreduce(MPI_IN_PLACE, values, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            MPI_Irecv(values, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &request);
            MPI_Send(values + 1, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            MPI_Barrier(MPI_COMM_WORLD);
        }
    }
    free(values);
    return MPI_Finalize();
}
