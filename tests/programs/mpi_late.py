"""mpi_late.py LIBRARY: opens MPICH privately and asks it for each function, as Julia does."""

import ctypes
import sys

from lines import say

IN_PLACE, INT, SUM, WORLD = ctypes.c_void_p(-1), 0x4C000405, 0x58000003, 0x44000000

mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL)
total = ctypes.c_int(21)
mpi.MPI_Init(None, None)
mpi.MPI_Allreduce(IN_PLACE, ctypes.byref(total), 1, INT, SUM, WORLD)
mpi.MPI_Finalize()
say(f"the sum is {total.value}")
