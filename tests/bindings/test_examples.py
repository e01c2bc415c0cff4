"""The programs in host-lib/examples, against NumPy."""

import json

import numpy as np
import pytest
from harness.lab import DPUCOLL, Layout, attempt, in_lab, quoted


def line(layout, program, options=""):
    return f"{quoted(DPUCOLL)} run {layout} {options} -- {quoted(DPUCOLL.parent)}/{program}"


def figures(layout, program):
    return [json.loads(text) for text in in_lab(Layout(), line(layout, program)).splitlines() if text.startswith("{")]


def refusal(layout, program, environment=""):
    done = attempt(Layout(), f"{environment} {line(layout, program)}")
    assert done.returncode == 1
    return done.stdout


def serial_cg(matrix):
    b = matrix @ np.sin(np.arange(len(matrix)) + 1)
    x, r, p, last, iterations = 0 * b, b, 0 * b, np.inf, 0
    while np.linalg.norm(r) > 1e-8 * np.linalg.norm(b):
        gamma = r @ (r / matrix.diagonal())
        p = r / matrix.diagonal() + gamma / last * p
        alpha = gamma / (p @ matrix @ p)
        x, r, last, iterations = x + alpha * p, r - alpha * (matrix @ p), gamma, iterations + 1
    return iterations, pytest.approx(np.linalg.norm(b - matrix @ x) / np.linalg.norm(b), rel=1e-2)


def check_cg(problem, matrix):
    wanted = serial_cg(matrix)
    for layout in "-n 1", "-n 5 --nodes 3":
        for form in "", "--pipelined":
            (got,) = figures(layout, f"cg {problem} {form}")
            assert (got["iterations"], got["residual"]) == wanted


def test_cg_matches_a_serial_solve_of_poissons_equation():
    eye = np.eye(11)
    second = 2 * eye - np.eye(11, k=1) - np.eye(11, k=-1)
    check_cg(
        "--poisson 11",
        sum(np.kron(np.kron(a, b), c) for a, b, c in [(second, eye, eye), (eye, second, eye), (eye, eye, second)]),
    )


def test_cg_reads_a_matrix_market_file_however_it_was_saved(tmp_path):
    rng = np.random.default_rng(1)
    lower = np.tril(rng.normal(size=(90, 90)) * (rng.random((90, 90)) < 0.1), -1)
    matrix = lower + lower.T + np.diag(rng.uniform(8, 30, 90))
    for form, kept, ending, start in (
        ("symmetric", np.tril(matrix), "\n", ""),
        ("General", matrix, " \r\n\r\n", "\ufeff"),
    ):
        entries = [f"{row + 1}\t{column + 1} {kept[row, column]:.17e}" for row, column in np.argwhere(kept)]
        lines = [f"{start}%%MatrixMarket matrix coordinate real {form}", "% café", f"90 90 {len(entries)}", *entries]
        (tmp_path / "a.mtx").write_bytes(ending.join(lines).encode())
        check_cg(f"--matrix {tmp_path}/a.mtx", matrix)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("2 2 3\n1 1 1\n2 2 1", "promises 3 entries"),
        ("2 2 2\n1 1 1\n2 2 1,5", "line 4"),
        ("2 2 2\n0 0 1\n1 1 1", "from 1 to 2"),
        ("99999999999 99999999999 1\n1 1 1", "too short"),
        ("2 2 1\n1 1 1", "not positive in row 2"),
        ("2 2 3\n1 1 1\n2 2 1\n2 1 -9", "not positive definite"),
    ],
)
def test_cg_names_what_is_wrong_with_a_file(tmp_path, body, cause):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate real symmetric\n{body}")
    assert cause in refusal("-n 2", f"cg --matrix {tmp_path}/a.mtx")


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("-n 6 --nodes 3", "211 97 301 --panel 40"),
        ("-n 4 --nodes 2", "1 300 3"),
        ("-n 3", "50 2 0"),
        ("-n 1", "64 64 64 --ahead 0"),
        ("-n 4 --nodes 2", "131 70 90 --panel 32 --opencl"),
    ],
)
def test_summa_matches_a_serial_product(layout, shape):
    assert figures(layout, f"summa {shape} --check")[0]["largest_error"] < 1e-4


def test_three_kernels_give_what_one_device_and_numpy_give():
    rows, columns = 192, 512
    numbers = np.arange(rows * columns) ** 2 % 251
    n, steps = np.arange(rows * columns) + 1, 0
    while (n > 1).any():
        n, steps = np.where(n == 1, 1, np.where(n % 2, 3 * n + 1, n // 2)), steps + (n > 1)
    results = [
        numbers.reshape(rows, columns) % 16 @ (numbers[:columns] % 16),
        np.bincount(numbers, minlength=256) + 1,
        steps,
    ]
    got = figures("-n 3 --nodes 2", "kernels --scale 3")
    assert [run["checksum"] for run in got] == [result @ (np.arange(len(result)) % 7 + 1) for result in results]
    assert all(sum(run["shares"]) == pytest.approx(1) for run in got)


def test_a_kernel_that_builds_on_only_some_ranks_reports_the_compilers_log_on_all(tmp_path):
    for rank in range(3):
        (tmp_path / f"{rank}.cl").write_text(f"kernel void matrix_times_vector() {{ {'misspelt' * (rank == 1)}; }}")
    script = f"{quoted(DPUCOLL.parent)}/kernels --source {tmp_path}/$DPUCOLL_RANK.cl >{tmp_path}/$DPUCOLL_RANK.log 2>&1 || true"
    in_lab(Layout(), f"{quoted(DPUCOLL)} run -n 3 -- sh -c '{script}'")
    assert all("undeclared identifier 'misspelt'" in (tmp_path / f"{rank}.log").read_text() for rank in range(3))
    assert "no OpenCL device" in refusal("-n 2", "kernels", f"OCL_ICD_VENDORS={tmp_path}")


def test_a_job_loses_a_rank_replaces_it_and_finishes():
    printed = in_lab(Layout(), line("-n 4 --nodes 2", "survive", "--keep-going"))
    assert "ranks [0, 2, 3] go on from step" in printed
    assert f"the sum is {sum(n * n for n in range(1_000_000))}, from 4 ranks" in printed
