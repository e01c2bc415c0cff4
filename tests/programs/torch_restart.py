"""torch_restart.py RANK: under `torchrun --max-restarts 2`, that rank is late, and dies before and then after joining."""

import os
import sys
import time
from datetime import timedelta

import dpucoll.torch  # noqa: F401
import torch
import torch.distributed as dist
from lines import say

attempt, is_victim = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.environ["RANK"] == sys.argv[1]
time.sleep(1.5 * is_victim)
if is_victim and attempt == 0:
    os._exit(1)
for _ in range(3):
    dist.init_process_group("dpucoll", timeout=timedelta(seconds=60))
    if is_victim and attempt == 1:
        os._exit(1)
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
    dist.destroy_process_group()
say(f"attempt {attempt} sums to {int(total)}")
