"""How a group's ranks learn their team's id.

A store outlives groups and processes, and after a restart holds whatever the last attempt left. So nothing
in it is trusted by its name: each rank asks under a fresh random word, and rank 0 answers to that word.
"""

import hashlib
import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .._team import Team
from ._memory import session

_LONGEST_PAUSE_SECONDS = 0.02


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> Team:
    """Like Gloo, it returns once every rank has come, after which none needs the store."""
    team_id = _ask(store, rank, timeout) if rank else session().new_team_id()
    if rank == 0:
        _answer(store, team_id, size, timeout)
        store.set(_receipt(team_id, 0), "yes")
    # Ranks join only once all have come, so that the group's timeout rules and not the agent's.
    store.wait([_receipt(team_id, 0)], timeout)
    team = session().join(team_id, rank, size, name=os.environ.get("DPUCOLL_JOB_NAME", "torch"))
    team.barrier(timeout=timeout.total_seconds() or None).wait()
    return team


def _receipt(team_id: str, rank: int) -> str:
    return f"dpucoll/taken/{hashlib.sha256(team_id.encode()).hexdigest()[:32]}/{rank}"


def _ask(store: Store, rank: int, timeout: timedelta) -> str:
    word = secrets.token_hex(16)
    store.set(f"dpucoll/question/{rank}", word)
    store.wait([f"dpucoll/answer/{word}"], timeout)
    team_id = store.get(f"dpucoll/answer/{word}").decode()
    store.set(_receipt(team_id, rank), "yes")
    return team_id


def _answer(store: Store, team_id: str, size: int, timeout: timedelta) -> None:
    answered, since = dict.fromkeys(range(1, size), ""), time.monotonic()
    while answered:
        for rank, last in list(answered.items()):
            if not store.check([f"dpucoll/question/{rank}"]):
                continue
            # The question is read first, since one that follows a receipt is for the next group.
            word = store.get(f"dpucoll/question/{rank}").decode()
            if store.check([_receipt(team_id, rank)]):
                del answered[rank]
            elif word != last:
                answered[rank] = word
                store.set(f"dpucoll/answer/{word}", team_id)
        waited = time.monotonic() - since
        if answered and timeout and waited > timeout.total_seconds():
            absent = ", ".join(map(str, list(answered)[:16]))
            raise dist.DistStoreError(f"dpucoll: after {timeout}, these ranks have not joined the group: {absent}")
        time.sleep(min(waited / 4, _LONGEST_PAUSE_SECONDS) if answered else 0)
