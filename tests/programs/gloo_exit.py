"""For programs that end on the real Gloo, as the reference."""

import time

import torch
import torch.distributed as dist


def let_gloo_drop_its_tensors():
    """Its threads do so after a work has finished, and abort if Python is ending by then (pytorch issue 190489).

    torch has no call that waits for them. Any other backend gets no pause, and must end well without one.
    """
    if isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo):
        time.sleep(0.5)
