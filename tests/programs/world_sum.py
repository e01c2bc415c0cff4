"""world_sum.py [before|after]: sums over the launcher's ranks, and with mpi4py too, started before or after that."""

import sys

import dpucoll
import numpy
from lines import say

if sys.argv[1:] == ["before"]:
    from mpi4py import MPI
team = dpucoll.Session().world()
total = numpy.array([team.rank + 1])
team.allreduce(total).wait()
if sys.argv[1:]:
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1) == total[0]
say(f"{team.size} ranks sum to {total[0]}")
