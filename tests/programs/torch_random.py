"""torch_random.py FIRST_SEED SEEDS: runs random legal programs on Gloo and on dpucoll, and compares every tensor.

Values are small whole numbers, so that no order of adding changes a result.
"""

import random
import sys

import dpucoll.torch  # noqa: F401
import torch
import torch.distributed as dist
from lines import say

OPS = dist.ReduceOp
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]


class Program:
    """Every rank draws the same choices. Each call returns its works, and notes the tensors to compare."""

    def __init__(self, seed, group):
        self.choices, self.group = random.Random(seed), group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.values = torch.Generator().manual_seed(seed * 64 + self.rank)
        self.own = random.Random(seed * 64 + self.rank)

    def tensor(self, rows, is_dense=False):
        """Sometimes a view into the middle of a larger one, and sometimes with gaps."""
        before, gap = self.own.choice([0, 0, 1, 5000]), 1 if is_dense else self.own.choice([1, 1, 1, 2])
        whole = torch.randint(3, (before + rows + 1, self.columns * gap), generator=self.values).to(self.dtype)
        self.wholes.append(whole)
        return whole[before:-1, ::gap]

    def run(self):
        works, compared = [], []
        for _ in range(self.choices.randint(1, 12)):
            draw = self.choices.choice
            self.dtype = draw([*FLOATS, *INTEGERS, torch.complex64])
            self.rows, self.columns, self.wholes = draw([0, 1, 2, 7, 100, 9000, 70000]), draw([1, 3]), []
            self.root = self.choices.randrange(self.size)
            ops = [OPS.SUM] + [OPS.PRODUCT, OPS.MIN, OPS.MAX] * (not self.dtype.is_complex)
            self.op = draw(ops + [OPS.BAND, OPS.BOR, OPS.BXOR] * (self.dtype in INTEGERS))
            call = draw(CALLS)
            self.common = {"group": self.group, "async_op": draw([False, True])}
            made = call(self)
            works += [work for work in (made if isinstance(made, list) else [made]) if work]
            compared += [(call.__name__, whole) for whole in self.wholes]
            self.own.shuffle(works)
            if self.own.random() < 0.3 and works:
                self.finish(works.pop())
        dist.barrier(self.group)
        for work in works:
            self.finish(work)
        return compared

    def finish(self, work):
        if self.own.random() < 0.3 and not isinstance(work, Transfer):
            work.get_future().wait()
        else:
            work.wait()

    def list(self, rows):
        return [self.tensor(rows) for _ in range(self.size)]


class Transfer:
    """A work that has no future in Gloo."""

    def __init__(self, work):
        self.wait = work.wait


def all_reduce(p):
    return dist.all_reduce(p.tensor(p.rows, is_dense=True), p.op, **p.common)


def all_reduce_again_and_again(p):
    """A tensor may be used again and again."""
    tensor = p.tensor(p.rows, is_dense=True)
    for _ in range(3):
        dist.all_reduce(tensor.copy_(torch.randint(3, tensor.shape, generator=p.values)), p.op, p.group)


def sparse_all_reduce(p):
    p.dtype, p.rows = torch.float32, min(p.rows, 100)
    sparse = p.tensor(p.rows + 1).to_sparse(p.choices.choice([1, 2]))
    p.wholes.append(sparse)
    return dist.all_reduce(sparse, **p.common)


def reduce(p):
    work = dist.reduce(p.tensor(p.rows, is_dense=True), op=p.op, group_dst=p.root, **p.common)
    # Gloo leaves partial results on the other ranks.
    p.wholes = p.wholes[: p.rank == p.root]
    return work


def broadcast(p):
    return dist.broadcast(p.tensor(p.rows, is_dense=True), group_src=p.root, **p.common)


def all_gather(p):
    return dist.all_gather(p.list(p.rows + 1), p.tensor(p.rows + 1), **p.common)


def all_gather_into_tensor(p):
    return dist.all_gather_into_tensor(p.tensor((p.rows + 1) * p.size, True), p.tensor(p.rows + 1, True), **p.common)


def reduce_scatter_tensor(p):
    p.dtype, p.op = (torch.float32, OPS.SUM) if p.dtype.is_complex else (p.dtype, p.op)
    own, every = p.tensor(p.rows + 1, True), p.tensor((p.rows + 1) * p.size, True)
    # Gloo's work for it has no future, and fills the output only in `wait`.
    work = dist.reduce_scatter_tensor(own, every, p.op, **p.common)
    return work and Transfer(work)


def gather(p):
    p.dtype = torch.float32 if p.dtype.is_complex else p.dtype
    every = p.list(p.rows + 1) if p.rank == p.root else None
    return dist.gather(p.tensor(p.rows + 1, True), every, group_dst=p.root, **p.common)


def scatter(p):
    every = [p.tensor(p.rows + 1, True) for _ in range(p.size)] if p.rank == p.root else None
    return dist.scatter(p.tensor(p.rows + 1, True), every, group_src=p.root, **p.common)


def all_to_all_single(p):
    rows = [[p.choices.randint(0, p.rows) for _ in range(p.size)] for _ in range(p.size)]
    sent, received = rows[p.rank], [row[p.rank] for row in rows]
    output, data = p.tensor(sum(received), True), p.tensor(sum(sent), True)
    return dist.all_to_all_single(output, data, received, sent, **p.common)


def shift(p):
    """Round a ring, so that every rank has one sender and may receive from any."""
    distance, tag = p.choices.randrange(1, p.size), p.choices.randrange(1 << 30)
    source = p.own.choice([None, (p.rank - distance) % p.size])
    receive = dist.irecv(p.tensor(p.rows + 1, True), group=p.group, tag=tag, group_src=source)
    send = dist.isend(p.tensor(p.rows + 1, True), group=p.group, tag=tag, group_dst=(p.rank + distance) % p.size)
    return [Transfer(receive), Transfer(send)]


def barrier(p):
    return dist.barrier(**p.common)


CALLS = [all_reduce, all_reduce_again_and_again, sparse_all_reduce, reduce, broadcast, all_gather, gather, scatter]
CALLS += [all_gather_into_tensor, reduce_scatter_tensor, all_to_all_single, shift, barrier]


def main(first, seeds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    everyone = list(range(dist.get_world_size()))
    pairs = [[dist.new_group(ranks, backend=name) for name in ("gloo", "dpucoll")] for ranks in (everyone, [0, 2])]
    tensors = 0
    for seed in range(first, first + seeds):
        groups = pairs[seed % 4 == 0]
        if groups[0] == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        for (name, wanted), (_, got) in zip(*(Program(seed, group).run() for group in groups), strict=True):
            assert torch.equal(wanted.to_dense(), got.to_dense()), f"seed {seed}: {name} of {got.dtype} differs"
            tensors += 1
    say(f"{tensors} tensors are alike")
    dist.destroy_process_group()


main(*map(int, sys.argv[1:]))
