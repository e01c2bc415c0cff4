! Three offloaded calls, through the old bindings and the new.
subroutine with_the_module()
  use mpi
  integer :: request, error
  double precision :: values(3)
  values = [1, 2, 3]
  call MPI_Iallreduce(MPI_IN_PLACE, values, 3, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, request, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  if (any(values /= [2, 4, 6]) .or. request /= MPI_REQUEST_NULL) error stop 1
end subroutine

program fortran
  use mpi_f08
  type(MPI_Comm) :: copy
  type(MPI_Request) :: requests(1)
  integer :: rank
  integer, asynchronous :: ranks(2)
  complex :: total
  call MPI_Init()
  call with_the_module()
  call MPI_Comm_dup(MPI_COMM_WORLD, copy)
  call MPI_Comm_rank(copy, rank)
  call MPI_Iallgather(rank, 1, MPI_INTEGER, ranks, 1, MPI_INTEGER, copy, requests(1))
  call MPI_Allreduce(cmplx(1, rank), total, 1, MPI_COMPLEX, MPI_SUM, copy)
  call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE)
  if (any(ranks /= [0, 1]) .or. total /= cmplx(2, 1)) error stop 2
  call MPI_Finalize()
end program
