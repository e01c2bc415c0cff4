"""What `auto` chooses, the table that it goes by, `dpucoll tune`, and the report."""

import re
import tomllib

import pytest
from harness.lab import DPUCOLL, ROOT, Layout, attempt, in_lab, quoted
from harness.mpi import OPEN_MPI_4

TWO = Layout()
TABLE = 'version = 1\n\n[[layout]]\nnodes = 1\nranks_per_node = 2\n\n[layout.blocking]\nallreduce = "0..1KiB"\n'


def job(mode, scenario="plain", layout=TWO):
    return f"{OPEN_MPI_4.offloaded(layout, mode)} {OPEN_MPI_4.compiled('tests/programs/mpi_unusual.c')} {scenario}"


def shares(printed):
    parts = r"late ranks took (?P<late>\S+)%, transfer (?P<transfer>\S+)%, and point-to-point calls (?P<point_to_point>\S+)%"
    return {part: float(share) for part, share in re.search(parts, printed).groupdict().items()}


def test_auto_keeps_what_would_be_slower_and_says_why(mpi):
    program = mpi.compiled("tests/programs/mpi_vector.cpp", "mpicxx")
    for layout, fates in (
        (TWO, ["offloaded 1, passed 2", "by the waiting ranks", "too small"]),
        (Layout(nodes=2), ["offloaded 2, passed 1", "on the agent", "gathered over MPI"]),
    ):
        printed = in_lab(layout, f"{mpi.offloaded(layout, 'auto')} {program}")
        assert all(part in printed for part in [*fates, "a communicator of one"]), printed
    assert "offloaded 0, passed 3" in in_lab(TWO, f"{mpi.offloaded(TWO, 'never')} {program}")


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("0..1KiB", " 0 .. 1 kib ").rstrip(),
        TABLE.replace("0..1KiB", "1MiB.., 0..1KiB"),
    ],
    ids=["clean", "saved on Windows", "typed", "two ranges"],
)
def test_the_users_table_decides(text, tmp_path):
    (tmp_path / "table").write_bytes(text.encode())
    printed = in_lab(TWO, f"DPUCOLL_MPI_TABLE={tmp_path}/table {job('auto')}")
    assert re.search(r"1 MPI_Allreduce +by the waiting ranks\n +1 MPI_Iallreduce +left to MPI: no gain", printed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        (TABLE.replace("version = 1", "version = 2"), "it is of version 2, and this release reads 1"),
        (TABLE.replace("allreduce", "alreduce"), "alreduce"),
        (TABLE.replace("0..1KiB", "1KiB"), 'expected sizes such as "256KiB.."'),
        (TABLE + "#" * (1 << 20), "it is over 1 MiB"),
    ],
    ids=["missing", "newer", "typo", "no range", "too large"],
)
def test_a_bad_table_is_named(text, cause, tmp_path):
    if text:
        (tmp_path / "table").write_text(text)
    done = attempt(TWO, f"DPUCOLL_MPI_TABLE={tmp_path}/table {job('auto')}")
    assert done.returncode
    assert f"cannot use the table {tmp_path}/table" in done.stdout
    assert cause in done.stdout


def test_a_table_of_version_1_is_read():
    printed = in_lab(TWO, f"DPUCOLL_MPI_TABLE={quoted(ROOT)}/tests/stored/mpi-table-1.toml {job('auto')}")
    assert re.search(r"1 MPI_Allreduce +by the waiting ranks\n +1 MPI_Iallreduce +left to MPI: too small", printed)


def test_every_rank_goes_by_rank_0s_table(tmp_path):
    (tmp_path / "0").write_text(TABLE)
    line = job("auto").replace(" env ", f" sh -c 'DPUCOLL_MPI_TABLE={tmp_path}/$PMIX_RANK exec \"$@\"' - env ")
    assert "offloaded 1, passed 1" in in_lab(TWO, line)


def test_tune_adds_its_layout_to_the_table_and_jobs_read_that(tmp_path):
    table = tmp_path / "config/dpucoll/mpi-table.toml"
    table.parent.mkdir(parents=True)
    table.write_text(TABLE.replace("ranks_per_node = 2", "ranks_per_node = 3"))
    assert "offloaded 1, passed 1" in in_lab(TWO, job("auto"))
    assert f"Wrote {table}" in in_lab(TWO, f"{OPEN_MPI_4.launch(TWO)} {quoted(DPUCOLL)} tune")
    rows = tomllib.loads(table.read_text())["layout"]
    assert [row["ranks_per_node"] for row in rows] == [3, 2]
    wins = sum(rows[1][form].get("allreduce", "").startswith("0B") for form in ("blocking", "nonblocking"))
    assert f"offloaded {wins}, passed {2 - wins}" in in_lab(TWO, job("auto"))


def test_the_report_covers_all_ranks_and_with_offload_off_is_a_profile():
    layout = Layout(ranks=3)
    offloaded, profiled = (in_lab(layout, job(mode, "rounding", layout)) for mode in ("always", "never"))
    for printed, runner in (offloaded, "agent"), (profiled, "MPI"):
        assert 0 < float(re.search(r"or (\S+)%, as a mean of 3 ranks", printed)[1]) < 100
        assert re.search(rf"allreduce +nonblocking +4KiB +{runner} +18 +{18 * 8000} ", printed), printed
    assert "left to MPI: offload is off" in profiled
    assert re.search(r"offloading .* pay: it would save about [\d.]+% of the wall time", profiled)


def test_waiting_for_a_late_rank_is_not_counted_as_a_gain():
    printed = in_lab(TWO, job("never", "late_rank"))
    assert shares(printed)["late"] > 30
    assert "offloading would not pay" in printed


@pytest.mark.parametrize("layout", [TWO, Layout(nodes=2)], ids=str)
@pytest.mark.parametrize(
    ("scenario", "most"),
    [("turns", "late"), ("posted_turns", "late"), ("halo", "point_to_point"), ("sums", "transfer")],
)
def test_the_report_says_where_the_time_in_mpi_goes(scenario, most, layout):
    program = OPEN_MPI_4.compiled("tests/programs/mpi_profiled.c")
    printed = in_lab(layout, f"{OPEN_MPI_4.offloaded(layout, 'never')} {program} {scenario}")
    found = shares(printed)
    assert max(found, key=found.get) == most, printed
    assert ("should pay" in printed) == (scenario == "sums" and layout == TWO), printed


@pytest.mark.parametrize(
    ("scenario", "layout", "advice"),
    [
        ("dot_products", Layout(ranks=4, nodes=4, delay_us=2000), "should pay: it would save"),
        ("dot_products", Layout(nodes=2, delay_us=2000), "would not pay: it would save about 0.0%"),
        ("buckets", Layout(nodes=2, mbit=500), "would not pay"),
        ("pivots", TWO, "would not pay: it would cost"),
    ],
)
def test_the_advice_counts_only_what_offloading_would_change(scenario, layout, advice):
    program = OPEN_MPI_4.compiled("tests/programs/mpi_profiled.c")
    assert advice in in_lab(layout, f"{OPEN_MPI_4.offloaded(layout, 'never')} {program} {scenario}")
