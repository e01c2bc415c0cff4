"""The suites that run unmodified torch programs on Gloo, and under `dpucoll run --gloo`."""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness.lab import CACHE, DPUCOLL, ROOT, quoted

from .contenders import Case, Figures, figures
from .report import Race, Report

NEWEST = next((CACHE / name for name in ("torch-pypi", "torch") if (CACHE / name).exists()), Path(sys.prefix))
PYTHON = quoted(NEWEST / "bin/python")


def download(model: str) -> None:
    """The lab has no way out."""
    script = f"import huggingface_hub as hub; hub.snapshot_download('{model}', allow_patterns=['*.json', 'model.safetensors'])"
    subprocess.run([NEWEST / "bin/python", "-c", script], check=True, env=os.environ | {"HF_HUB_VERBOSITY": "error"})


def run(program: str, is_ours: bool, case: Case) -> Figures:
    start = f"HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=eth0 {f'{quoted(DPUCOLL)} run --gloo --' * is_ours} {PYTHON}"
    start += f" -m torch.distributed.run --nnodes {case.nodes} --nproc-per-node {case.ranks // case.nodes}"
    lines = [
        f"{start} --master-addr 198.18.0.1 --node-rank {node} {quoted(ROOT)}/{program}" for node in range(case.nodes)
    ]
    others = "".join(f'$NETLAB_SSH 198.18.0.{node + 1} "{lines[node]}" & ' for node in range(1, case.nodes))
    return figures(case, f"{others} {lines[0]} && wait")


def against_gloo(report: Report, program: str, case: Case, title: str, tolerance: float = 0) -> Race:
    race = report.race(case, partial(run, program, True), {"Gloo": partial(run, program, False)}, title)
    if "result" in race.own and not math.isclose(race.own["result"], race.best("result"), rel_tol=tolerance):
        raise RuntimeError(f"{title}: the result is {race.own['result']}, and Gloo's {race.best('result')}")
    return race


def torch_calls(report: Report) -> None:
    race = against_gloo(report, "tests/peers/torch_calls.py", Case(), "Each of torch's blocking calls")
    for call, time_us in race.own.items():
        print(f"{call:32}{time_us:8.1f} µs, and on Gloo {race.best(call):8.1f}")
    report.at_least("torch, all_reduce of 3 KiB: speed-up over Gloo", race.gain("all_reduce"), 1000 / 15)
    report.at_least("torch, the call that gains the least: speed-up over Gloo", min(map(race.gain, race.own)), 1)


def decoding(report: Report) -> None:
    download("openai-community/gpt2")
    for case, place, target in (Case(), "1 node", 2.5), (Case(nodes=2, mbit=10000), "2 nodes at 10 Gbit/s", 3.2):
        title = f"GPT-2, tensor-parallel decoding, {place}"
        race = against_gloo(report, "tests/peers/decoding.py", case, title)
        report.at_least(f"{title}: speed-up over Gloo", race.gain(), target)


def fsdp2(report: Report) -> None:
    download("HuggingFaceTB/SmolLM2-135M")
    case, title = Case(nodes=2, mbit=2000), "SmolLM2-135M under FSDP2, 2 nodes at 2 Gbit/s"
    for flag in "", " --overlap":
        race = against_gloo(report, f"host-lib/examples/fsdp2.py{flag}", case, title + flag, 1e-2)
        report.at_least(f"{title}{flag}: speed-up over Gloo", race.gain(), 1.85)


def replacing(report: Report) -> None:
    if NEWEST.name != "torch-pypi":
        print("SKIPPED replacing a worker: it needs torch 2.16, which tests/run --long installs")
        return

    def replace(wrapper: str, case: Case) -> Figures:
        program = f"{PYTHON} {quoted(ROOT)}/tests/programs/torch_regroup.py replace /mnt"
        return figures(case, f"mount -t tmpfs tmpfs /mnt && GLOO_SOCKET_IFNAME=lo {wrapper} {program}")

    title = "From the call that replaces a worker to the first sum"
    race = report.race(
        Case(), partial(replace, f"{quoted(DPUCOLL)} run --gloo --"), {"Gloo": partial(replace, "")}, title
    )
    report.at_most(f"{title}: times Gloo's time", 1 / race.gain(), 0.5)
