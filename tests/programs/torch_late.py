"""Rank 2 comes to its group after the agent's limits.join_timeout, and well within the group's own."""

import os
import time

import torch
import torch.distributed as dist
from lines import say

time.sleep(3 * int(os.environ["RANK"] == "2"))
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
say(f"the sum is {int(total)}")
