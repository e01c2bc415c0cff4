"""Programs that we did not write, as shell lines."""

from pathlib import Path

from .lab import CACHE, ROOT, quoted


def petsc(program: str) -> str:
    folder = next(Path("/usr/lib/petscdir").glob("*/*-real"))
    python = f"env PYTHONPATH={folder}/lib/python3/dist-packages OPENBLAS_NUM_THREADS=1 /usr/bin/python3"
    return f"{python} {quoted(ROOT / program)}"


def hpcc(launch: str) -> str:
    """It prints the results file. The sample input's grid is 2 by 2."""
    sample = quoted(CACHE / "hpcc/usr/share/doc/hpcc/examples/_hpccinf.txt")
    return f"mount -t tmpfs tmpfs /mnt && cd /mnt && cp {sample} hpccinf.txt && OPENBLAS_NUM_THREADS=1 {launch} hpcc && cat hpccoutf.txt"
