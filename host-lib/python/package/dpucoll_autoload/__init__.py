"""`import torch` calls this in every program, so it stands apart from the package and loads that only if asked."""

import importlib
import os


def load() -> None:
    if os.environ.get("DPUCOLL_SERVE_GLOO") == "1":
        importlib.import_module("dpucoll.torch")
