"""Runs the suites, and exits with 1 if a target is missed."""

import argparse
import sys

from . import applications, examples, latency, models, native, node, scale, site, sweep, training, unmodified
from .report import Report

NATIVE = (
    native.allreduce,
    native.network,
    native.mid_sizes,
    native.agent,
    native.collectives,
    native.aggregator,
    native.growth,
    training.compression,
    training.opencl,
    site.fairness,
    site.tls,
    site.upgrade,
    scale.plan,
    scale.agents,
    scale.simulated,
)
NODE = node.loops, node.blocking, node.overhead, node.full_nodes
LATENCY = latency.krylov, latency.foam, latency.small_sums
TORCH = unmodified.pytorch, models.torch_calls, models.decoding, models.fsdp2, models.replacing, training.ddp
UNMODIFIED = *NODE, *LATENCY, unmodified.mpi, *TORCH, applications.solvers, applications.applications
PROGRAMS = *UNMODIFIED, examples.cg, examples.summa, examples.kernels
SUITES = {suite.__name__: suite for suite in (*NATIVE, *PROGRAMS, sweep.sweep)}

parser = argparse.ArgumentParser("tests/bench", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()}; use {', '.join(SUITES)}")

report = Report(max(1, arguments.rounds))
for name in arguments.suites or SUITES:
    SUITES[name](report)
sys.exit(0 if report.conclude() else 1)
