"""The installed wheel, with NumPy and with each torch. It runs the command that the wheel carries."""

import os
import pickle
import re
import shlex
import sys
from pathlib import Path

import pytest
from harness.lab import CACHE, ROOT, Layout, attempt, in_lab, quoted

PROGRAMS = quoted(ROOT / "tests/programs")
OURS = "(?:_Backend|Group)"


@pytest.fixture(params=["torch", "torch-pypi"])
def tools(request):
    """The start of a shell line that uses that environment, away from the checkout."""
    if request.param == "torch-pypi" and not os.environ.get("DPUCOLL_TEST_LONG"):
        pytest.skip("PyPI's torch is a 3 GB download; tests/run --long uses it")
    if not (CACHE / request.param).exists():
        pytest.skip("it needs micromamba, to install conda-forge's torch")
    return (
        f"cd /; export PYTHONDONTWRITEBYTECODE=1 GLOO_SOCKET_IFNAME=lo PATH={quoted(CACHE / request.param)}/bin:$PATH;"
    )


def torchrun(ranks, flag=""):
    return f"dpucoll run {flag} -- torchrun --nproc-per-node {ranks}"


def test_numpy_arrays():
    line = f"cd /; PATH={quoted(Path(sys.executable).parent)} dpucoll run -n 3 --nodes 2 -- python {PROGRAMS}/numpy_calls.py"
    assert in_lab(Layout(), line).count("all right") == 3


def test_the_wheels_command_runs_the_main_job():
    assert "4 ranks on 2 nodes" in in_lab(
        Layout(), f"cd /; {quoted(Path(sys.executable).parent)}/dpucoll perf allreduce -n 4 --nodes 2 --sizes 8,1M"
    )


def test_torchrun_across_two_nodes_from_a_script_and_on_the_named_interface(tools, tmp_path):
    script = tmp_path / "script"
    script.write_text(f'torchrun --nnodes 2 --master-addr node1 --master-port 29500 "$@" {PROGRAMS}/torch_calls.py')
    network = "ip link add fast netns node1 type veth peer name fast netns node2;" + "".join(
        f"ip -n node{k} address add 198.19.0.{k}/24 dev fast; ip -n node{k} link set fast up;" for k in (1, 2)
    )
    run = f"GLOO_SOCKET_IFNAME=fast dpucoll run -- sh {script}"
    job = f'$NETLAB_SSH 198.18.0.2 "{run} --node-rank 1" & {run} --node-rank 0 --nproc-per-node 2 && wait $!'
    count = "echo carried $(cat /sys/class/net/fast/statistics/tx_packets)"
    printed = in_lab(Layout(nodes=2), f"{tools} {network} {job} && {count}")
    assert printed.count("all right") == 3
    # A link that nothing uses carries about ten, of IPv6's own.
    assert int(re.search(r"carried (\d+)", printed)[1]) > 40


def test_the_groups_timeout_rules_and_not_the_agents(tools):
    line = f"{tools} DPUCOLL_LIMITS__JOIN_TIMEOUT=1s {torchrun(3, '--gloo')} {PROGRAMS}/torch_late.py"
    assert in_lab(Layout(), line).count("the sum is 3") == 3


def test_the_wheel_has_the_mpi_layer_wherever_it_is_installed(tmp_path):
    install = f"{sys.executable} -m pip install -q --no-index --no-deps --target {tmp_path} {ROOT}/target/wheel/*.whl"
    printed = in_lab(Layout(), f"cd /; {install} && {tmp_path}/bin/dpucoll run --mpi -- printenv LD_PRELOAD")
    assert f"{tmp_path}/bin/libdpucoll_mpi.so" in printed


def test_the_kubernetes_example_trains(tools):
    line = f"{tools} {torchrun(2)} {quoted(ROOT / 'deploy/kubernetes/train.py')}"
    assert in_lab(Layout(), line).count("ends with a loss") == 2


def test_every_call_of_torch_distributed(tools):
    assert in_lab(Layout(), f"{tools} {torchrun(3)} {PROGRAMS}/torch_calls.py").count("all right") == 3


def test_ddp_and_fsdp_match_gloos_losses_and_restore_a_checkpoint(tools, tmp_path):
    printed = in_lab(Layout(), f"{tools} {torchrun(4)} {PROGRAMS}/torch_train.py {tmp_path}")
    print(printed[-100:])
    assert printed.count("largest difference") == 4
    assert "buckets registered: False" in printed


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize(
    ("fault", "error"),
    [("rank", "rank 1 (process"), ("agent", "lost the agent of rank 1"), ("interrupt", "KeyboardInterrupt")],
)
def test_a_fault_in_the_middle_of_a_step_is_a_named_error(tools, kind, fault, error):
    # The shell keeps a killed rank from ending the job before the other has spoken.
    program = f"sh -c 'python {PROGRAMS}/torch_fault.py {kind} {fault}; exit $(($? * (1 - DPUCOLL_RANK)))'"
    done = attempt(Layout(), f"{tools} dpucoll run -n 2 --nodes 2 -- {program}")
    assert error in next((line for line in done.stdout.splitlines() if "rank 0 caught" in line), ""), done.stdout
    assert done.returncode == 3


@pytest.mark.parametrize(("flag", "served_by"), [("", "ProcessGroupGloo"), ("--gloo", OURS)], ids=["Gloo", "ours"])
def test_the_contract_is_gloos(tools, flag, served_by):
    printed = in_lab(Layout(), f"{tools} {torchrun(3, flag)} {PROGRAMS}/torch_contract.py")
    assert len(re.findall(f"all right on {served_by}", printed)) == 3


def test_random_programs_give_what_gloo_gives_under_torchs_own_checks(tools):
    first, seeds = map(int, os.environ.get("DPUCOLL_TEST_SEEDS", "0 4").split())
    for debug, start in ("OFF", first), ("DETAIL", first + seeds):
        line = f"{tools} TORCH_DISTRIBUTED_DEBUG={debug} {torchrun(3)} {PROGRAMS}/torch_random.py {start} {seeds}"
        assert len(re.findall(r"[1-9]\d+ tensors are alike", in_lab(Layout(), line))) == 3


@pytest.mark.parametrize("victim", [0, 1])
def test_torchrun_recovers_from_a_death_before_and_after_joining(tools, victim):
    printed = in_lab(Layout(), f"{tools} {torchrun(2)} --max-restarts 2 {PROGRAMS}/torch_restart.py {victim}")
    assert printed.count("attempt 2 sums to 3") == 2


def needs_backends(tools):
    if "torch-pypi" not in tools:
        pytest.skip("it needs torch 2.16, which tests/run --long uses")


@pytest.mark.parametrize("scenario", ["replace", "split", "shrink"])
def test_a_group_changes_its_members(tools, scenario, tmp_path):
    if scenario != "shrink":
        needs_backends(tools)
    printed = in_lab(
        Layout(), f"{tools} dpucoll run --gloo -- python {PROGRAMS}/torch_regroup.py {scenario} {tmp_path}"
    )
    assert len(re.findall(f"is right, on {OURS}", printed)) == (4 if scenario == "split" else 3), printed


@pytest.mark.parametrize(("flag", "kind"), [("--gloo", "gloo"), ("", "ours")])
def test_a_replica_of_torchft_is_killed_and_rejoins(tools, flag, kind, tmp_path):
    printed = in_lab(Layout(), f"{tools} dpucoll run {flag} -- python {PROGRAMS}/torch_replicas.py {kind} {tmp_path}")
    first, second = re.findall(f"on {OURS}, (step .*)", printed)
    assert first == second


def test_jobs_that_each_think_that_they_are_alone_find_each_other(tools):
    script = (
        "import sys, torch, torch.distributed as d, dpucoll.torch as ours; rank, one = int(sys.argv[1]), torch.ones(1);"
    )
    script += 'ours.new_group(d.TCPStore("node1", 29500, 2, rank == 0), rank, 2).allreduce([one]).wait(); print(one)'
    run = f"{tools} GLOO_SOCKET_IFNAME=eth0 dpucoll run -- python -c {shlex.quote(script)}"
    printed = in_lab(Layout(nodes=2), f"$NETLAB_SSH 198.18.0.2 {shlex.quote(run)} 1 & {run} 0 && wait $!")
    assert printed.count("tensor([2.])") == 2


def test_the_profiler_shows_each_call_with_its_size_and_its_time(tools, tmp_path):
    line = f"{tools} {torchrun(2, '--gloo')} {PROGRAMS}/torch_observed.py gloo profile {tmp_path}"
    assert in_lab(Layout(), line).count("is right") == 2


@pytest.mark.parametrize(("flag", "backend"), [("--gloo", "gloo"), ("", "dpucoll")])
def test_torchs_analyser_names_the_missing_rank_from_the_flight_recorder(tools, flag, backend, tmp_path):
    needs_backends(tools)
    job = f"{torchrun(3, flag)} {PROGRAMS}/torch_observed.py {backend} hang {tmp_path}"
    printed = in_lab(Layout(), f"{tools} {job} && torchfrtrace --prefix rank_ {tmp_path}")
    assert re.search(r"missing ranks: \{1\}", printed), printed
    states = [entry["state"] for entry in pickle.loads((tmp_path / "rank_0").read_bytes())["entries"]]
    assert states == ["completed", "completed", "scheduled"]


def test_a_program_may_end_during_a_callback(tools):
    assert in_lab(Layout(), f"{tools} {torchrun(2)} {PROGRAMS}/torch_exit.py").count("the callback saw 3") == 2


def test_hugging_faces_trainer_is_served_with_no_edit(tools, tmp_path):
    lines = (f"{tools} {torchrun(2, flag)} {PROGRAMS}/torch_trainer.py {tmp_path}" for flag in ("--gloo", ""))
    ours, gloos = (
        sorted(re.findall(r"rank (\d) on (\w+): losses (\S+) (\S+)", in_lab(Layout(), line))) for line in lines
    )
    assert [rank for rank, *_ in ours] == ["0", "1"]
    for (_, backend, *losses), (_, gloo, *expected) in zip(ours, gloos, strict=True):
        assert (bool(re.fullmatch(OURS, backend)), gloo) == (True, "ProcessGroupGloo")
        assert [*map(float, losses)] == pytest.approx([*map(float, expected)], rel=1e-4)


def test_a_failure_on_a_stream_reaches_the_future_or_else_ends_the_process(tools):
    line = f"{tools} {torchrun(2)} {PROGRAMS}/torch_stream_work.py"
    assert re.search(r"the future raised: .*rank 1 aborted", in_lab(Layout(), f"{line} future"), re.DOTALL)
    done = attempt(Layout(), f"{line} wait")
    assert done.returncode
    assert "ending the process, since a collective on a stream failed" in done.stdout
