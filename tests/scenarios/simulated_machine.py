"""Asserts on three ranks what CUDA and NCCL promise, and what the guard's tests rely on."""

import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def cuda(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).to(DEVICE)


def reduced(values, op):
    dist.all_reduce(values, op)
    return values.tolist()


def reductions():
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64):
        for op, expected in {"SUM": 6, "PRODUCT": -15, "MIN": -1, "MAX": 5, "AVG": 2}.items():
            values = cuda((-1, 2, 5)[RANK] if op != "PRODUCT" else (-1, 3, 5)[RANK], dtype=dtype)
            assert reduced(values, getattr(dist.ReduceOp, op)) == [expected], (dtype, op)
    for dtype in (torch.float32, torch.bfloat16):
        values = cuda(math.inf, math.nan, dtype=dtype) if RANK == 1 else cuda(-1, 1, dtype=dtype)
        infinite, undefined = reduced(values, dist.ReduceOp.SUM)
        assert infinite == math.inf and math.isnan(undefined)


def other_collectives():
    parts = cuda(*(10 * RANK + part for part in range(3)))
    result = cuda(0)
    dist.reduce_scatter(result, list(parts.split(1)))
    assert result.tolist() == [30 + 3 * RANK]
    result = cuda(0, 0, 0)
    dist.all_to_all_single(result, parts)
    assert result.tolist() == [RANK, 10 + RANK, 20 + RANK]
    gathered = [cuda(0) for _ in range(3)]
    dist.gather(cuda(RANK), gathered if RANK == 2 else None, dst=2)
    assert torch.cat(gathered).tolist() == ([0, 1, 2] if RANK == 2 else [0, 0, 0])
    dist.reduce(parts, dst=1)
    assert RANK != 1 or parts.tolist() == [30, 33, 36]


def ring_of_transfers():
    for turn in range(3):
        sent, received = cuda(RANK, turn), cuda(0, 0)
        batch = [
            dist.P2POp(dist.isend, sent, (RANK + 1) % 3),
            dist.P2POp(dist.irecv, received, (RANK - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert received.tolist() == [(RANK - 1) % 3, turn]


def subgroup():
    group = dist.new_group([0, 2])
    if RANK != 1:
        values = cuda(RANK + 1)
        dist.all_reduce(values, group=group)
        assert values.tolist() == [4]


def host_runs_ahead():
    """Rank 1 joins the collective only once rank 0 has come back from it, and from a kernel behind it."""
    values, signal = cuda(1), Path("queued")
    while RANK == 1 and not signal.exists():
        time.sleep(0.01)
    dist.all_reduce(values)
    doubled = values * 2
    if RANK == 0:
        assert not torch.cuda.current_stream().query()
        signal.touch()
    assert doubled.tolist() == [6]


torch.cuda.set_device(DEVICE)
dist.init_process_group("nccl", device_id=DEVICE)
for check in (reductions, other_collectives, ring_of_transfers, subgroup, host_runs_ahead):
    check()
dist.destroy_process_group()
print(RANK, torch.cuda.get_device_properties(DEVICE).uuid, torch.cuda.device_count())
