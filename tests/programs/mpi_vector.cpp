// One large allreduce and one small one, from C++.
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <vector>

int main() {
  MPI_Init(nullptr, nullptr);
  std::vector<double> values(1 << 20, 1.5);
  for (int count : {1 << 20, 1}) {
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, values.data(), count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  }
  MPI_Barrier(MPI_COMM_SELF);
  MPI_Finalize();
  return values.front() != 6 || values.back() != 3;
}
