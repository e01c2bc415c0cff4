"""mpi4py-fft's transforms of a cube, there and back."""

import json

import numpy as np
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray

transform = PFFT(MPI.COMM_WORLD, (128, 128, 128), dtype=complex, planner_effort="FFTW_ESTIMATE")
field = newDistArray(transform, False)
field[:] = np.random.default_rng(MPI.COMM_WORLD.rank).random(field.shape)
for _ in range(20):
    field[:] = transform.backward(transform.forward(field))
total = MPI.COMM_WORLD.allreduce(float(np.abs(field).sum()))
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps({"result": total}))
