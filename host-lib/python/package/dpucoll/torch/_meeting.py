"""How a group's ranks come to hold one team: through a store, from handles, or from a group that they were in."""

import functools
import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from .._error import Error
from .._team import Team
from ._memory import is_private, session

_LONGEST_PAUSE_SECONDS = 0.02
_ADDRESS = np.dtype("S272")


@dataclass(frozen=True)
class Membership:
    """With what the ranks need to form another team without a word between them, even after this one has failed."""

    team: Team
    secret: str
    agents: Sequence[str]

    def part(self, purpose: str, ranks: Sequence[int], name: str, timeout: timedelta) -> "Membership":
        """Only the listed ranks call it."""
        agents = [self.agents[rank] for rank in ranks]
        secret = _digest(self.secret, purpose, *map(str, ranks))
        return _join_and_wait(secret, agents, ranks.index(self.team.rank), name, timeout)


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _machine() -> str:
    """It is the same for processes that share a loopback interface."""
    return _digest(Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net"))


def _join(team_id: str, rank: int, size: int, name: str, timeout: timedelta) -> Team:
    """The group's timeout rules, and not the agent's."""
    core = session().join(team_id, rank, size, name.encode()[:128].decode(errors="ignore"), True)
    return Team(core, timeout.total_seconds() or None, True)


def _join_and_wait(secret: str, agents: Sequence[str], rank: int, name: str, timeout: timedelta) -> Membership:
    team = _join(f"{secret}@{agents[0]}", rank, len(agents), name, timeout)
    team.barrier().wait()
    return Membership(team, secret, agents)


def new_handle() -> str:
    return f"{_machine()}/{session().new_team_id()}"


def from_handles(
    store: Store, uuid: int, handles: Sequence[str], own: str, name: str, timeout: timedelta
) -> Membership:
    """It needs the store only where the ranks must first find agents that can reach each other."""
    if own not in handles or len(set(handles)) < len(handles) or not all("@" in handle for handle in handles):
        raise Error("dpucoll: the handles must be dpucoll's, with this rank's among them, and none twice")
    spans_machines = len({handle.partition("/")[0] for handle in handles}) > 1
    if spans_machines and any(map(is_private, handles)):
        return meet(PrefixStore(f"reconfigure/{uuid}", store), handles.index(own), len(handles), name, timeout)
    agents = [handle.partition("@")[2] for handle in handles]
    return _join_and_wait(_digest(str(uuid), *handles), agents, handles.index(own), name, timeout)


def meet(store: Store, rank: int, size: int, name: str, timeout: timedelta) -> Membership:
    """Like Gloo, it returns once every rank has come, after which none needs the store.

    A store outlives groups and processes, and after a restart holds whatever the last attempt left. So nothing in it
    is trusted by its name: each rank asks under a fresh random word, and rank 0 answers with this meeting's own.
    """
    meeting = _ask(store, rank, timeout) if rank else secrets.token_hex(16)
    if rank == 0:
        spans_machines = _answer(store, meeting, size, timeout) != {_machine()}
        store.set(_receipt(meeting, 0), f"{spans_machines:d}{session(spans_machines=spans_machines).new_team_id()}")
    store.wait([_receipt(meeting, 0)], timeout)
    told = store.get(_receipt(meeting, 0)).decode()
    own_agent = session(spans_machines=told[0] == "1").new_team_id().partition("@")[2]
    team, agents = _join(told[1:], rank, size, name, timeout), np.zeros(size, _ADDRESS)
    team.allgather(np.array([own_agent], _ADDRESS), agents).wait()
    return Membership(team, told, [agent.decode() for agent in agents])


def _receipt(meeting: str, rank: int) -> str:
    return f"dpucoll/taken/{meeting}/{rank}"


def _ask(store: Store, rank: int, timeout: timedelta) -> str:
    word = secrets.token_hex(16)
    store.set(f"dpucoll/question/{rank}", word)
    store.wait([f"dpucoll/answer/{word}"], timeout)
    meeting = store.get(f"dpucoll/answer/{word}").decode()
    store.set(_receipt(meeting, rank), _machine())
    return meeting


def _answer(store: Store, meeting: str, size: int, timeout: timedelta) -> set[str]:
    """Returns the ranks' machines."""
    answered, machines, since = dict.fromkeys(range(1, size), ""), {_machine()}, time.monotonic()
    while answered:
        for rank, last in list(answered.items()):
            if not store.check([f"dpucoll/question/{rank}"]):
                continue
            # The question is read first, since one that follows a receipt is for the next group.
            word = store.get(f"dpucoll/question/{rank}").decode()
            if store.check([_receipt(meeting, rank)]):
                machines.add(store.get(_receipt(meeting, rank)).decode())
                del answered[rank]
            elif word != last:
                answered[rank] = word
                store.set(f"dpucoll/answer/{word}", meeting)
        waited = time.monotonic() - since
        if answered and timeout and waited > timeout.total_seconds():
            absent = ", ".join(map(str, list(answered)[:16]))
            raise dist.DistStoreError(f"dpucoll: after {timeout}, these ranks have not joined the group: {absent}")
        time.sleep(min(waited / 4, _LONGEST_PAUSE_SECONDS) if answered else 0)
    return machines
