"""Programs that we did not write, as shell lines."""

from pathlib import Path

from .lab import CACHE, ROOT, quoted


def petsc(side: int) -> str:
    folder = next(Path("/usr/lib/petscdir").glob("*/*-real"))
    return f"env PYTHONPATH={folder}/lib/python3/dist-packages OPENBLAS_NUM_THREADS=1 /usr/bin/python3 {quoted(ROOT / 'tests/programs/petsc_pipecg.py')} {side}"


def hpcc(launch: str) -> str:
    """It prints the results file. The sample input's grid is 2 by 2."""
    sample = quoted(CACHE / "hpcc/usr/share/doc/hpcc/examples/_hpccinf.txt")
    return f"mount -t tmpfs tmpfs /mnt && cd /mnt && cp {sample} hpccinf.txt && OPENBLAS_NUM_THREADS=1 {launch} hpcc && cat hpccoutf.txt"
