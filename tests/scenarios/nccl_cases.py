"""Small jobs for two ranks on the nccl backend: nccl_cases.py NAME.

They know nothing about the launcher, and run on the simulated machine as on a GPU. tests/e2e/nccl_table.py
lists what each must yield.
"""

import ctypes
import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
CASES = {}
# Longer than gpurun needs to prove a deadlock.
PAUSE = 8
IS_SIMULATED = "STANDIN_GPUS" in os.environ
# The cycles for which torch.cuda._sleep keeps a GPU busy for a second or more.
CYCLES_A_SECOND = 1_000_000_000 if IS_SIMULATED else 2_000_000_000


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def start():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")


def ones(count=4):
    return torch.ones(count).cuda()


def step(group=None):
    """The all_reduce returns at once, and the host waits a line later."""
    values = ones()
    dist.all_reduce(values, group=group)
    assert values.tolist() == [dist.get_world_size(group)] * 4


def compute(seconds):
    """Takes time on ever different lines, so that the rank never looks as if it waited."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        numbers = list(range(100))
        numbers.reverse()
        numbers.sort()
        numbers.clear()


def two_groups():
    """Both are connected. Rank 1 gets them in the other order."""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        step(group)
    return groups[::-1] if RANK == 1 else groups


def gather_functionally(values):
    """As DTensor and torch.compile do it."""
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(functional.all_gather_into_tensor(values, 2, dist.group.WORLD.group_name))


def capture_a_gather(pause=0):
    values = ones()
    gather_functionally(values).cpu()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gather_functionally(values)
        time.sleep(pause)
    return graph, values


# Healthy jobs.


@case
def ok():
    start()
    for _ in range(5):
        step()


@case
def import_race():
    """Rank 1 waits before torch._dynamo is loaded, and then loads it by making an optimizer.

    An import by another thread breaks that only now and then, so the case fails on the import itself.
    """
    start()
    step()
    if RANK == 0:
        compute(5)
    step()
    if "torch._inductor" in sys.modules:
        raise RuntimeError("another thread imports torch._inductor")
    torch.optim.SGD([nn.Parameter(ones())], lr=0.1)
    step()


@case
def graph_capture():
    """A capture holds a functional all_gather, as DTensor issues it, and rank 1 has a slow moment in it."""
    start()
    step()
    graph, _inputs = capture_a_gather(pause=4 * RANK)
    graph.replay()
    step()
    time.sleep(4 * RANK)
    step()


@case
def foreign_capture():
    """Another library than torch captures a graph on rank 0, while a collective is pending there."""
    start()
    step()
    time.sleep(6 * RANK)
    stream = torch.cuda.Stream()
    work = dist.all_reduce(ones(), async_op=True)
    if RANK == 0:
        runtime, handle, graph = ctypes.CDLL(None), ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p()
        assert runtime.cudaStreamBeginCapture(handle, 0) == 0
        time.sleep(4)
        assert runtime.cudaStreamEndCapture(handle, ctypes.byref(graph)) == 0
    work.wait()
    step()


@case
def captures_apart():
    """Rank 1 captures one graph more, which shifts its numbers. Both leave while rank 0's GPU is busy."""
    start()
    step()
    values = ones()
    dist.broadcast(values, 0)
    if RANK == 1:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            dist.broadcast(values, 0)
    else:
        torch.cuda._sleep(PAUSE * CYCLES_A_SECOND)
    dist.broadcast(values, 0)
    dist.all_reduce(values)


@case
def crossed_asynchronously():
    """Two groups in opposite orders, which is legal without waits between. Rank 0's GPU is busy meanwhile."""
    start()
    first, second = two_groups()
    values, others = ones(), ones()
    works = [dist.all_reduce(values, group=first, async_op=True)]
    torch.cuda._sleep(PAUSE * CYCLES_A_SECOND)
    others.cpu()
    works.append(dist.all_reduce(others, group=second, async_op=True))
    for work in works:
        work.wait()
    assert (values + others).tolist() == [4] * 4


@case
def crossed_with_gloo():
    """Rank 0's host is free to go on to the barrier that rank 1 waits in, though it takes its time."""
    start()
    step()
    on_host = dist.new_group(backend="gloo")
    values = ones()
    if RANK == 1:
        dist.barrier(on_host)
    dist.all_reduce(values)
    if RANK == 0:
        # This loop is always found in `.item()`, as a thread would be that waited for the GPU there.
        number, end = torch.ones(1), time.monotonic() + PAUSE
        for _ in iter(lambda: time.monotonic() < end, False):
            number.item()
        dist.barrier(on_host)
    assert values.tolist() == [2] * 4


@case
def deadlock_with_gloo():
    start()
    step()
    on_host = dist.new_group(backend="gloo")
    if RANK == 1:
        dist.barrier(on_host)
    step()
    if RANK == 0:
        dist.barrier(on_host)


@case
def compiled():
    """Prints how much torch.compile traces around a collective that breaks its graph."""
    start()
    graphs = []

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=count)
    def average(values):
        values = values * 2
        dist.all_reduce(values, async_op=True).wait()
        return values / 4

    assert average(ones()).tolist() == [1] * 4
    counters = torch._dynamo.utils.counters
    print(
        len(graphs),
        "graphs,",
        counters["frames"]["total"],
        "frames,",
        counters["graph_break"].total(),
        "breaks",
    )


@case
def blocking_wait():
    """Without a watchdog, each rank is late once, the recorder's ring wraps between, and rank 1 ends last."""
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    start()
    step()
    if RANK == 0:
        time.sleep(4)
    else:
        compute(4)
    for _ in range(150):
        step()
    if RANK == 0:
        compute(4)
    step()
    step()
    if RANK == 1:
        time.sleep(PAUSE)


@case
def blocking_future():
    """Without a watchdog, a collective is awaited through its future. Later both ranks do other work."""
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    start()
    step()
    dist.all_reduce(ones(), async_op=True).get_future().wait()
    torch.cuda.synchronize()
    for second in range(PAUSE):
        print(f"rank {RANK} has uploaded part {second}")
        time.sleep(1)
    step()


# Rank 1 is late, or fails.


@case
def late_rank():
    start()
    step()
    if RANK == 1:
        time.sleep(3600)
    step()


@case
def late_without_watchdog():
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    late_rank()


@case
def late_for_first_use():
    """Rank 1 is late for a group's first collective, which is issued from C++."""
    start()
    if RANK == 1:
        time.sleep(3600)
    gather_functionally(ones()).cpu()


@case
def late_without_recorder():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    late_rank()


@case
def busy_gpu():
    """Both ranks have issued the collective, but on rank 1 it is behind a kernel that takes a minute."""
    os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
    start()
    step()
    values = ones()
    if RANK == 1:
        torch.cuda._sleep(60 * CYCLES_A_SECOND)
    dist.all_reduce(values)
    values.cpu()


def exchange():
    sent, received = ones(), ones()
    batch = [dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    received.cpu()


@case
def late_stage():
    """A pipeline stage is late for its second batch of sends and receives."""
    start()
    step()
    exchange()
    if RANK == 1:
        time.sleep(3600)
    exchange()


@case
def late_first_stage():
    """The same in the first batch, for which NCCL has to connect the two."""
    start()
    step()
    if RANK == 1:
        time.sleep(3600)
    exchange()


@case
def nccl_timeout():
    """torch's own timeout ends rank 0, which waits for rank 1."""
    # The watchdog waits this long before it aborts the process, or four times as long up to torch 2.14.
    # By then gpurun has let go of its message.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "4000")
    start()
    step()
    group = dist.new_group(timeout=datetime.timedelta(seconds=PAUSE))
    step(group)
    if RANK == 1:
        time.sleep(3600)
    while True:
        values = ones()
        dist.all_reduce(values, group=group)
        values.cpu()


@case
def crash():
    start()
    step()
    if RANK == 1:
        raise ValueError("sample 1234 has no label")
    step()


# Deadlocks.


def diverge():
    """The tensors are large, since NCCL may let small collectives of different kinds pass."""
    values, gathered = ones(1 << 20), ones(2 << 20)
    dist.all_gather_into_tensor(gathered, values)
    dist.all_reduce(values)
    if RANK == 1:
        dist.all_gather_into_tensor(gathered, values)
    else:
        dist.all_reduce(values[:4])
    values[0].item()


@case
def mismatch():
    start()
    diverge()


@case
def mismatch_without_watchdog():
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    mismatch()


@case
def mismatch_after_capture():
    start()
    step()
    graph, _inputs = capture_a_gather()
    graph.replay()
    diverge()


@case
def recorder_off():
    """A mismatch under the default of torch 2.10 and older, where only a variable turns the recorder on."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    mismatch()


@case
def first_use():
    """A mismatch of collectives that are new to the group, so that the hosts block while NCCL connects."""
    start()
    step()
    values = ones()
    if RANK == 1:
        dist.broadcast(values, 0)
    else:
        dist.all_gather([ones(), ones()], values)
    values.cpu()


@case
def crossed_groups():
    start()
    for group in two_groups():
        step(group)


@case
def crossed_ahead():
    """Each host has issued both collectives, so by their numbers every rank has arrived everywhere."""
    start()
    values = ones()
    for group in two_groups():
        dist.all_reduce(values, group=group)
    values.cpu()


@case
def crossed_first_use():
    start()
    groups = [dist.new_group(), dist.new_group()]
    for group in reversed(groups) if RANK == 1 else groups:
        step(group)


# Training.


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


def train(model, device="cuda", batches=6, before_step=lambda number: None):
    """Returns the losses. It reads them only at the end, so the host runs ahead of the device."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(1 + RANK)
    data = [(torch.randn(4, 3, 8, 8).to(device), torch.randint(10, (4,)).to(device)) for _ in range(batches)]
    losses = []
    for number, (images, labels) in enumerate(data):
        before_step(number)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def check_against_gloo(losses):
    model = DistributedDataParallel(make_net(), process_group=dist.new_group(backend="gloo"))
    expected = train(model, "cpu")
    print(f"rank {RANK}: last loss {losses[-1]:.9f}, on gloo {expected[-1]:.9f}")
    # The simulated machine computes with the CPU's kernels, so there the bits are the same.
    tolerance = 0 if IS_SIMULATED else 0.05
    is_close = torch.allclose(torch.tensor(losses), torch.tensor(expected), rtol=tolerance, atol=0)
    assert is_close, f"the losses are {losses}, and on gloo {expected}"


def pause_rank_1(number):
    """Makes rank 0 queue its kernels behind a collective."""
    if RANK == 1 and number == 3:
        time.sleep(1)


@case
def ddp_ok():
    start()
    check_against_gloo(train(DistributedDataParallel(make_net().cuda()), before_step=pause_rank_1))


@case
def fsdp_ok():
    from torch.distributed.fsdp import fully_shard

    start()
    net = make_net().cuda()
    for module in net[0], net[5], net:
        fully_shard(module)
    check_against_gloo(train(net, before_step=pause_rank_1))


@case
def ddp_stride():
    start()
    net = make_net().cuda()
    if RANK == 1:
        net.to(memory_format=torch.channels_last)
    train(DistributedDataParallel(net))


@case
def ddp_uneven():
    start()
    train(DistributedDataParallel(make_net().cuda()), batches=7 if RANK == 1 else 6)
    dist.barrier()


@case
def ddp_crash():
    def read_sample(number):
        if RANK == 1 and number == 3:
            raise ValueError("sample 1234 has no label")

    start()
    train(DistributedDataParallel(make_net().cuda()), before_step=read_sample)


@case
def ddp_crash_once():
    (ddp_crash if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else ddp_ok)()


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CASES:
        sys.exit(f"usage: nccl_cases.py {'|'.join(CASES)}")
    CASES[sys.argv[1]]()
    dist.destroy_process_group()
