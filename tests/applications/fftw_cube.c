/* FFTW-MPI's transforms of a cube, there and back. It prints their time, and a sum of what comes back. */
#include <complex.h>
#include <fftw3-mpi.h>
#include <stdio.h>

enum { SIDE = 96, ROUNDS = 50 };

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  fftw_mpi_init();
  ptrdiff_t planes, first, room = fftw_mpi_local_size_3d(SIDE, SIDE, SIDE, MPI_COMM_WORLD, &planes, &first);
  fftw_complex *field = fftw_alloc_complex(room), *spectrum = fftw_alloc_complex(room);
  unsigned flags = FFTW_MEASURE | FFTW_DESTROY_INPUT;
  fftw_plan there = fftw_mpi_plan_dft_3d(SIDE, SIDE, SIDE, field, spectrum, MPI_COMM_WORLD, FFTW_FORWARD, flags | FFTW_MPI_TRANSPOSED_OUT);
  fftw_plan back = fftw_mpi_plan_dft_3d(SIDE, SIDE, SIDE, spectrum, field, MPI_COMM_WORLD, FFTW_BACKWARD, flags | FFTW_MPI_TRANSPOSED_IN);
  ptrdiff_t count = planes * SIDE * SIDE;
  for (ptrdiff_t i = 0; i < count; i++) field[i] = (first + i) % 101;
  double since = MPI_Wtime();
  for (int round = 0; round < ROUNDS; round++) {
    fftw_execute(there);
    fftw_execute(back);
    for (ptrdiff_t i = 0; i < count; i++) field[i] /= SIDE * SIDE * SIDE;
  }
  double total = 0;
  for (ptrdiff_t i = 0; i < count; i++) total += creal(field[i]) * (i % 7);
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (first == 0) printf("{\"seconds\": %f, \"result\": %.6f}\n", MPI_Wtime() - since, total);
  return MPI_Finalize();
}
