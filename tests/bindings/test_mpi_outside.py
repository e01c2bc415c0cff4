"""Programs that we did not write, with everything offloaded that can be."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness.lab import CACHE, Layout, in_lab, quoted
from harness.mpi import MPICH_4, OPEN_MPI_4
from harness.outside import hpcc, petsc

FOUR = Layout(ranks=4, nodes=2)
LONG = pytest.mark.skipif(not os.environ.get("DPUCOLL_TEST_LONG"), reason="it is slow; tests/run --long runs it")


def counts(printed):
    return map(int, re.search(r"offloaded (\d+), passed (\d+)", printed).groups())


def test_hpcc_passes_its_own_verification():
    layout = Layout(ranks=4)
    printed = in_lab(layout, hpcc(OPEN_MPI_4.offloaded(layout, "always")))
    offloaded, passed = counts(printed)
    print("hpcc: offloaded", offloaded, "passed", passed)
    assert "\nSuccess=1\n" in printed
    assert "FAILED" not in printed
    assert offloaded > 0.95 * (offloaded + passed)


def test_petsc_takes_the_same_steps_with_every_iallreduce_offloaded():
    launches = OPEN_MPI_4.offloaded(FOUR, "always"), OPEN_MPI_4.launch(FOUR)
    printed = [in_lab(FOUR, f"{launch} {petsc('tests/programs/petsc_pipecg.py')} 60") for launch in launches]
    ours, theirs = (json.loads(re.search("{.*}", text)[0]) for text in printed)
    assert ours["iterations"] == theirs["iterations"]
    assert ours["error"] == pytest.approx(theirs["error"], rel=1e-2)
    ((calls, fate),) = re.findall(r"(\d+) MPI_Iallreduce +(.*)", printed[0])
    assert (int(calls) >= ours["iterations"], fate) == (True, "on the agent")


@pytest.mark.parametrize(
    ("python", "mpi", "mode"),
    [
        ("/usr/bin/python3", OPEN_MPI_4, "always"),
        pytest.param(sys.executable, OPEN_MPI_4, "always", marks=LONG),
        (sys.executable, OPEN_MPI_4, "auto"),
        (sys.executable, MPICH_4, "always"),
    ],
    ids=["Debian", "PyPI on Open MPI", "PyPI on Open MPI, passed on", "PyPI on MPICH"],
)
def test_mpi4py_passes_its_own_collective_tests(python, mpi, mode, tmp_path):
    version = subprocess.check_output([python, "-c", "import mpi4py; print(mpi4py.__version__)"], text=True).strip()
    archive = CACHE / f"mpi4py-{version}.tar.gz"
    if not archive.exists():
        download = ["download", "-q", "--no-deps", "--no-build-isolation", "--no-binary", "mpi4py", "-d", CACHE]
        subprocess.run([sys.executable, "-m", "pip", *download, f"mpi4py=={version}"], check=True)
    with tarfile.open(archive) as source:
        source.extractall(tmp_path, [member for member in source if "/test/" in member.name])
    # MPICH's ranks spin, so it gets no more of them than there are cores.
    layout, library = (Layout(), "libmpi.so.12") if mpi == MPICH_4 else (Layout(ranks=3), "libmpi.so.40")
    # PyPI's wheel knows MPICH by another name than Debian's.
    (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    tests = f"{python} -m unittest discover -s {quoted(tmp_path / f'mpi4py-{version}/test')} -p 'test_cco_*.py'"
    printed = in_lab(
        layout, f"LD_LIBRARY_PATH={tmp_path} MPI4PY_LIBMPI={library} {mpi.offloaded(layout, mode)} {tests}"
    )
    print(re.findall(r"Ran \d+ tests|OK \(.*\)|offloaded.*", printed))
    assert list(counts(printed))[mode == "auto"] > 10_000
