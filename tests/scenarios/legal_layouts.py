"""Programs for 4 ranks that the layout guard must let pass: legal_layouts.py CASE...

Each case trains a step. Last comes a real mismatch on rank 2, to show that the guard was watching.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
RANK = dist.get_rank()


def step(model, width=4):
    model(torch.ones(2, width, device=DEVICE)).sum().backward()


def stack(depth=2, width=4, device=DEVICE):
    return nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(depth)))


def different_models_in_different_groups():
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    step(DDP(stack(1 + RANK // 2), process_group=groups[RANK // 2]))
    if RANK < 2:
        step(DDP(stack(5), process_group=groups[0]))


def several_models_and_a_group_made_twice():
    first, second = dist.new_group([0, 1, 2, 3]), dist.new_group([0, 1, 2, 3])
    for depth, group in enumerate((first, second, None, first), 1):
        step(DDP(stack(depth), process_group=group))


def tied_and_lazy_parameters():
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4), nn.Linear(4, 4)).to(DEVICE)
    model[2].weight = model[1].weight
    model(torch.ones(2, 4, device=DEVICE))
    step(DDP(model))


def ignored_parameters():
    model = stack()
    model[0].expert = nn.Linear(1 + RANK, 2, device=DEVICE)
    model[0].register_buffer("memory", torch.zeros(1 + RANK, device=DEVICE))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.expert.weight", "0.expert.bias", "0.memory"])
    step(DDP(model))


def frozen_parameters_in_another_memory_format():
    model = stack()
    model[0].teacher = nn.Conv2d(2, 2, 3, device=DEVICE).requires_grad_(False)
    if RANK == 1:
        model[0].teacher.to(memory_format=torch.channels_last)
    step(DDP(model))


def renumbered_layers():
    layers = [nn.Identity()] * (RANK == 3) + list(stack(3))
    step(DDP(nn.Sequential(*layers)))


def a_copy_on_one_rank():
    model = DDP(stack())
    if RANK == 0:
        copy.deepcopy(model.module)
        copy.copy(model)
    step(DDP(stack(3)))


def buffers_that_are_not_broadcast():
    model = stack()
    model.register_buffer("queue", torch.zeros(1 + RANK, device=DEVICE))
    step(DDP(model, broadcast_buffers=False))


def no_init_sync():
    if RANK == 0:
        DDP(nn.Linear(3, 3, device=DEVICE), init_sync=False)
    model = stack()
    model.own = nn.Parameter(torch.zeros(1 + RANK, device=DEVICE), requires_grad=False)
    step(DDP(model, init_sync=False))


def compiled_on_some_ranks():
    step(DDP(torch.compile(stack(), backend="eager") if RANK % 2 else stack()))
    step(torch.compile(DDP(stack(), init_sync=False), backend="eager"))


def mesh(*names):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(DEVICE.type, (2, 2) if len(names) == 2 else (4,), mesh_dim_names=names)


def fully_shard(module, **options):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, **options)


def blocks_sharded_in_turn_and_in_any_order():
    world = mesh("dp")
    with torch.device("meta" if RANK else "cpu"):
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    for turn in range(4):
        if turn == RANK:
            for block in list(model)[:: 1 if RANK % 2 else -1]:
                fully_shard(block, mesh=world)
            fully_shard(model, mesh=world)
        dist.barrier()
    step(model.to_empty(device=DEVICE))


def a_student_that_one_rank_keeps_in_a_dict():
    world, student, teacher = mesh("dp"), stack(2), stack(3)
    to_log = {"student": student} if RANK == 0 else {}
    step(fully_shard(student, mesh=world))
    step(fully_shard(teacher, mesh=world))
    to_log.clear()


def hybrid_sharding_with_ignored_parameters():
    model = stack()
    model.own = nn.Parameter(torch.zeros(1 + RANK, device=DEVICE))
    step(fully_shard(model, mesh=mesh("replicate", "shard"), ignored_params={model.own}))


def pipeline_stages():
    grid = mesh("stage", "dp")
    step(fully_shard(stack(1 + grid["stage"].get_local_rank()), mesh=grid["dp"]))


def tensor_parallel_with_uneven_shards():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    grid = mesh("dp", "tp")
    plan = {"0": ColwiseParallel()}
    DDP(parallelize_module(nn.Sequential(nn.Linear(4, 5)), grid["tp"], plan), device_mesh=grid["dp"])
    step(fully_shard(parallelize_module(stack(1), grid["tp"], plan), mesh=grid["dp"]))


def fsdp_with_a_wrap_policy():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = stack(device="meta" if RANK else "cpu")
    model[0].own = nn.Embedding(1 + RANK, 2)
    options = {"auto_wrap_policy": ModuleWrapPolicy({nn.Linear}), "ignored_states": [model[0].own]}
    step(FullyShardedDataParallel(model, device_id=DEVICE, **options))


def wrappers_that_do_not_communicate():
    from torch.distributed.fsdp import FullyShardedDataParallel

    world = mesh("dp")
    return (
        lambda model: DDP(model, init_sync=False),
        lambda model: fully_shard(model, mesh=world),
        lambda model: FullyShardedDataParallel(model, device_id=DEVICE),
    )


def models_wrapped_in_any_order_late_or_alone():
    for wrap in wrappers_that_do_not_communicate():
        depths = [1, 2] if RANK % 2 else [2, 1]
        if RANK == 3:
            dist.barrier()
        models = {depth: wrap(stack(depth)) for depth in [3] * (RANK == 0) + depths}
        if RANK != 3:
            dist.barrier()
        step(models[1])
        step(models[2])


def models_first_run_in_any_order():
    world, grid, order = mesh("dp"), mesh("replicate", "shard"), 1 if RANK < 2 else -1
    plain = [DDP(stack(depth), init_sync=False) for depth in (1, 2)]
    gathered = [fully_shard(stack(depth), mesh=world) for depth in (1, 2)]
    replicated = [fully_shard(stack(depth), mesh=grid) for depth in (1, 2)]
    for model in gathered:
        model.unshard()
    for models in (plain, gathered, replicated):
        losses = {model: model(torch.ones(2, 4, device=DEVICE)).sum() for model in models[::order]}
        for model in models:
            losses[model].backward()


def models_made_equal_after_sharding():
    model = stack().to(torch.float64 if RANK else torch.float32).requires_grad_(RANK != 1)
    step(fully_shard(model, mesh=mesh("dp")).float().requires_grad_())


for case in sys.argv[1:]:
    globals()[case]()
    dist.barrier()
    if RANK == 0:
        print("passed", case, flush=True)
dist.barrier()
DDP(nn.ModuleDict({"canary": nn.Linear(4, 5 if RANK == 2 else 4)}).to(DEVICE))
