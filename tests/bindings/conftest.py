import pytest
from harness.mpi import INTEL_MPI, MPICH_4, MPICH_5, MVAPICH, OPEN_MPI_4, OPEN_MPI_5


@pytest.fixture(params=[OPEN_MPI_4, OPEN_MPI_5, MPICH_4, MPICH_5, INTEL_MPI, MVAPICH], ids=lambda mpi: mpi.name)
def mpi(request):
    if not request.param.tool("mpirun").exists():
        pytest.skip("it needs micromamba, or for Intel MPI x86, to install this MPI")
    return request.param


@pytest.fixture(autouse=True)
def no_table_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
