"""Solves a 2-D Poisson problem with PETSc's pipelined CG: petsc_pipecg.py SIDE."""

import sys
import time

from petsc4py import PETSc

side = int(sys.argv[1])
matrix = PETSc.Mat().createAIJ((side * side, side * side), nnz=5)
for row in range(*matrix.getOwnershipRange()):
    y, x = divmod(row, side)
    near = [
        row + step for step, is_inside in ((-side, y), (-1, x), (1, side - 1 - x), (side, side - 1 - y)) if is_inside
    ]
    matrix.setValues(row, [row, *near], [4] + [-1] * len(near))
matrix.assemble()
solution, right = matrix.createVecs()
solution.set(1)
matrix.mult(solution, right)

solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("pipecg")
solver.setTolerances(rtol=1e-9)
started = time.perf_counter()
solver.solve(right, solution)
micros = 1e6 * (time.perf_counter() - started)
PETSc.Sys.Print(f'{{"iterations": {solver.its}, "error": {(solution - 1).norm()}, "time_us": {micros}}}')
