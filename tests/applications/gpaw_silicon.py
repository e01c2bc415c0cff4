"""GPAW's ground state of eight silicon atoms, in plane waves."""

import json

from ase.build import bulk
from gpaw import GPAW, PW
from gpaw.mpi import world

crystal = bulk("Si", cubic=True)
crystal.calc = GPAW(mode=PW(300), kpts=(2, 2, 2), symmetry="off", txt=None)
energy = crystal.get_potential_energy()
if world.rank == 0:
    print(json.dumps({"result": energy}))
