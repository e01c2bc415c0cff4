"""What programs rely on in Gloo, on three ranks. It never names dpucoll, and must pass with and without it."""

import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from gloo_exit import let_gloo_drop_its_tensors
from lines import say

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
rank, ranks = dist.get_rank(), range(3)
SHORT = timedelta(seconds=2)


def own(count=4):
    return torch.full((count,), rank + 1.0)


def fails(call, *arguments, **keywords):
    since = time.monotonic()
    try:
        call(*arguments, **keywords)
    except RuntimeError:
        return time.monotonic() - since < 20
    return False


def is_gloo():
    return isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)


def soon(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))


def a_barrier_fills_earlier_outputs():
    every, small, large = [torch.zeros(4) for _ in ranks], own(1), own(8 << 20)
    dist.all_gather(every, own(), async_op=True)
    dist.all_reduce(small, async_op=True)
    dist.all_reduce(large, async_op=True)
    dist.barrier()
    assert (large[-1], small, [part[0] for part in every]) == (6, 6, [1, 2, 3])


def outputs_fill_with_no_call_at_all():
    every, small = [torch.zeros(4) for _ in ranks], own(1)
    dist.all_gather(every, own(), async_op=True)
    dist.all_reduce(small, async_op=True)
    assert soon(lambda: small == 6 and every[2][3] == 3)


def a_transfer_is_timed_only_while_it_is_waited_for():
    group, message = dist.new_group(timeout=SHORT), own()
    work = [dist.irecv, dist.isend][rank](message, 2, group, tag=rank) if rank < 2 else None
    time.sleep(3)
    dist.barrier()
    dist.all_reduce(total := own(), group=group)
    if work:
        work.wait()
    else:
        dist.send(message, 0, group, tag=0)
        dist.recv(message, 1, group, tag=1)
    assert (total[0], message[0]) == (6, [3, 2, 2][rank])
    assert rank > 0 or fails(dist.recv, message, 1, group)


def queued_collectives_do_not_time_out_while_the_group_moves():
    group, works = dist.new_group(timeout=SHORT), []
    for _ in range(10):
        time.sleep(0.3 * (rank == 2))
        works.append(dist.all_reduce(own(), group=group, async_op=True))
    assert all(work.wait() for work in works)


def timeouts_are_runtime_errors():
    group, other, options = dist.new_group(), dist.new_group(), dist.AllreduceOptions()
    options.timeout = timedelta(milliseconds=300)
    if rank < 2:
        work = group.allreduce([own()], options)
        assert fails(work.wait, timedelta(milliseconds=1))
        assert fails(work.wait)
        assert work.is_completed()
        assert fails(work.get_future().wait)
        assert fails(dist.monitored_barrier, other, options.timeout) if rank == 0 else True
    dist.barrier()


def a_monitored_barrier_with_no_time_fails_at_once():
    other = dist.new_group()
    assert rank > 0 or fails(other.monitored_barrier, timedelta(0))
    dist.barrier()


def only_rank_0_times_a_monitored_barrier():
    time.sleep(1.5 * (rank == 0))
    dist.monitored_barrier(timeout=timedelta(seconds=1))


def bad_arguments_are_runtime_errors_that_leave_the_group_whole():
    assert fails(dist.all_reduce, own().to_sparse(), dist.ReduceOp.MAX)
    assert fails(dist.send, own(), (rank + 1) % 3, tag=-1)
    assert fails(dist.group.WORLD.broadcast, own(), 7)
    assert fails(dist.all_to_all_single, own(), own())
    dist.all_reduce(total := own())
    assert total[0] == 6


def a_callback_may_wait_for_a_later_one():
    later_ran = threading.Event()
    first, second = (dist.new_group() for _ in range(2))
    dist.barrier(second)
    time.sleep(0.5 * (rank > 0))
    future = dist.all_reduce(own(), group=first, async_op=True).get_future()
    # On the rank that came early, it cannot have finished, so the callback is not run by this thread.
    future = future.then(lambda _: rank > 0 or later_ran.wait(30))
    dist.all_reduce(own(), group=first, async_op=True).get_future().then(lambda _: later_ran.set())
    assert future.wait()


def a_work_that_was_waited_for_has_a_future_that_is_done():
    for asks_first in [False, True] * 10:
        work = dist.all_reduce(own(), async_op=True)
        if asks_first:
            work.get_future()
        work.wait()
        assert work.get_future().value()[0][0] == 6


def a_callbacks_error_reaches_only_its_own_future():
    future = dist.all_reduce(own(), async_op=True).get_future()
    assert fails(future.then(lambda _: 1 / 0).wait)
    assert future.wait()[0][0] == 6


def sequence_numbers_count_calls():
    group = dist.new_group()
    before = group._get_sequence_number_for_group()
    dist.all_reduce(own(), group=group)
    dist.broadcast(own(), 0, group)
    assert group._get_sequence_number_for_group() == before + 2


def a_rank_may_bring_several_tensors():
    tensors = [own(), 10 * own()]
    dist.group.WORLD.allreduce(tensors).wait()
    assert [tensor[0] for tensor in tensors] == [66, 66]
    tensors = [own(), 10 * own()]
    dist.group.WORLD.broadcast(tensors).wait()
    assert [tensor[0] for tensor in tensors] == [1, 1]


def a_receive_from_any_source_says_who_sent():
    if rank > 0:
        for turn in range(20):
            dist.send(torch.tensor([rank, turn]), 0, tag=3)
        return
    messages = [torch.zeros(2, dtype=torch.int64) for _ in range(40)]
    for message in messages[:30]:
        assert dist.recv(message, tag=3) == message[0]
    works = [dist.irecv(message, tag=3) for message in messages[30:]]
    assert all(work.wait() and work._source_rank() == got[0] for work, got in zip(works, messages[30:], strict=True))
    for sender in 1, 2:
        assert [turn for source, turn in messages if source == sender] == list(range(20))


def a_receive_from_any_source_needs_no_wait_to_free_its_sender():
    work = dist.irecv(message := own(), tag=4) if rank == 0 else None
    if rank == 2:
        dist.send(own(), 0, tag=4)
    dist.barrier()
    assert rank > 0 or (work.wait() and message[0] == 3)


def sparse_gradients_train_alike_on_every_rank():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10, 2, sparse=True))
    model(torch.tensor([rank, 9])).sum().backward()
    wanted = torch.tensor([1 / 3] * 3 + [0] * 6 + [1])
    torch.testing.assert_close(model.module.weight.grad.to_dense()[:, 0], wanted)


def an_output_may_overlap_its_input():
    gradient = torch.arange(3000.0)
    dist.reduce_scatter_tensor(gradient[:1000], gradient)
    assert torch.equal(gradient[:1000], 3 * torch.arange(1000.0) + 3000 * rank)
    every = torch.full((12,), rank + 1.0)
    dist.all_gather_into_tensor(every, every[2:6])
    assert every.tolist() == [1] * 4 + [2] * 4 + [3] * 4


def any_number_of_operations_may_be_in_flight():
    sent, received = torch.arange(9000.0).view(-1, 1) + rank, torch.zeros(9000, 1)
    time.sleep(rank == 2)
    works = [dist.irecv(row, (rank - 1) % 3) for row in received] + [dist.isend(row, (rank + 1) % 3) for row in sent]
    assert all(work.wait() for work in works)
    assert torch.equal(received, sent - rank + (rank - 1) % 3)


def thousands_of_receives_may_be_matched_in_any_order():
    received = torch.zeros(6000, 1)
    if rank == 0:
        assert all(work.wait() for work in [dist.irecv(row, 1, tag=tag) for tag, row in enumerate(received)])
        assert torch.equal(received[:, 0], torch.arange(6000.0))
    for tag in reversed(range(6000 * (rank == 1))):
        dist.send(torch.tensor([float(tag)]), 0, tag=tag)


def ranks_may_differ_in_waiting_and_in_layout():
    for rank_that_differs in ranks:
        # Gloo takes no notice of strides.
        has_gaps = rank == rank_that_differs and not is_gloo()
        data = torch.full((4, 2), rank + 1.0)[:, 0] if has_gaps else own()
        dist.broadcast(data, 1)
        work = dist.all_reduce(data, async_op=rank == rank_that_differs)
        assert work is None or work.wait()
        assert data.tolist() == [6] * 4


def memory_goes_back_with_the_tensors():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) >> 8

    before = resident_mib()
    for mib in 35, 45:
        dist.all_gather([torch.empty(mib << 18) for _ in ranks], own(mib << 18))
    dist.barrier()
    assert soon(lambda: resident_mib() - before < 100)


def the_group_goes_by_gloos_name():
    assert dist.get_backend() == "gloo"
    dist.all_gather_object(every := [None] * 3, rank)
    assert every == [0, 1, 2]


for name, scenario in list(globals().items()):
    if getattr(scenario, "__module__", "") == __name__ and name.count("_") > 2:
        scenario()
        dist.barrier()

# A rank that never waits, and leaves, still does its part. Gloo does that in torch 2.13 but not in 2.16.
backend = dist.group.WORLD._get_backend(torch.device("cpu"))
if not is_gloo():
    last = own(1 << 20)
    # Longer than Python takes to end.
    time.sleep(3 * (rank > 0))
    work = dist.broadcast(last, 0, async_op=True)
    assert rank == 0 or (work.wait() and last[-1] == 1)
    del work
say(f"all right on {type(backend).__name__}")
let_gloo_drop_its_tensors()
dist.destroy_process_group()
