"""Builds the wheel with maturin, after building the command and the MPI layer that it carries.

For RDMA: pip install --config-settings build-args="--features verbs" ./host-lib/python
"""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin

# Only a wheel's scripts stay together wherever it is installed.
CARRIED = {name: f"carried/scripts/{name}" for name in ("dpucoll", "libdpucoll_mpi.so")}


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    features = ["--features=verbs"] * any("verbs" in word for word in maturin.get_maturin_pep517_args(config_settings))
    subprocess.run(["cargo", "build", "--release", "--workspace", *features], check=True)
    metadata = json.loads(subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"]))
    for name, place in CARRIED.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["install", "--strip", Path(metadata["target_directory"], "release", name), place], check=True)
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
