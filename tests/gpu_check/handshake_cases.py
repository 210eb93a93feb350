"""The cases for the handshake, the devices and the doctor."""

import functools
import json
import os
import resource
import signal
import socket
import sys

from machine import BUNDLE, COUNT_GPUS, Skip
from registry import CASES, alone, case

# The fewest ranks that have a majority.
RANKS = 3
MODEL = [
    {"name": "stem.weight", "dtype": "float32", "shape": [64, 3, 3, 3]},
    {"name": "dw_conv.weight", "dtype": "float32", "shape": [64, 1, 3, 3]},
    {"name": "head.weight", "dtype": "bfloat16", "shape": [10, 64]},
    {"name": "bank", "kind": "buffer", "dtype": "int64", "shape": [10, 64]},
]
TORCH_FACTS = """
import torch
print(torch.__version__)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "/libnccl.so" in line})
"""
LAUNCH_LOOP = """
import time, torch
values, count = torch.ones(4).cuda().add_(1), 0
end = time.monotonic() + 3
while time.monotonic() < end:
    count += values.add_(1) is values
print(count // 3)
"""


def changed(index, **fields):
    return [{**tensor, **fields} if i == index else tensor for i, tensor in enumerate(MODEL)]


def many_tensors(count):
    return [{"name": f"layers.{i}.weight", "dtype": "float16", "shape": [i + 1, 8]} for i in range(count)]


def shake(machine, layouts, transport="nccl", env=None):
    layout = machine.write_layouts(layouts)
    arguments = ("--handshake", transport, "--layout", layout, "echo", "started")
    return machine.run_ranks(len(layouts), *arguments, env=env)


def timings(result):
    nccl = result.handshake["nccl"]
    assert nccl["kernel"], f"the kernel did not run\n{result.stderr}"
    steps = ", ".join(f"{step} {seconds * 1000:.1f}" for step, seconds in nccl["step_seconds"].items())
    return f"handshake {result.handshake['seconds'] * 1000:.0f} ms ({steps})"


def expect_agreement(machine, layouts, env=None):
    result = shake(machine, layouts, env=env).expect(0)
    assert (result.stdout, result.stderr) == ("started\n" * len(layouts), ""), result.stdout + result.stderr
    assert result.handshake["nccl"]["differing_ranks"] == []
    assert len(layouts) == 1 or result.handshake["nccl"]["network"], "NCCL has not named its network"
    return timings(result)


def expect_mismatch(machine, odd_rank, odd, tensor, usual=MODEL):
    layouts = [odd if rank == odd_rank else usual for rank in range(RANKS)]
    on_gpu = shake(machine, layouts).expect(65, "layout", [odd_rank])
    on_host = shake(machine, layouts, "host").expect(65, "layout", [odd_rank])
    assert on_gpu.stdout == "", "a rank started its program"
    assert on_gpu.handshake["nccl"]["differing_ranks"] == [odd_rank]
    assert tensor in on_gpu.stderr and on_gpu.cause["detail"] == on_host.cause["detail"], on_gpu.stderr
    return timings(on_gpu)


@case
@alone
def kernel_cold_and_warm(machine):
    cache = {"CUDA_CACHE_PATH": machine.directory / "jit-cache"}
    return "\n".join(f"{name}: {expect_agreement(machine, [MODEL], cache)}" for name in ("cold", "warm"))


@case
def kernel_empty_and_large(machine):
    return "\n".join(f"{n} tensors: {expect_agreement(machine, [many_tensors(n)])}" for n in (0, 100_000))


@case
def torch_uses_the_same_nccl(machine):
    result = machine.run_ranks(1, "--handshake", "nccl", "true").expect(0)
    nccl = result.handshake["nccl"]
    facts = machine.output_of(sys.executable, "-c", TORCH_FACTS)
    assert facts, f"{sys.executable} cannot import torch"
    version, loaded = facts.splitlines()[-2:]
    found = (
        f"{nccl['gpu']}, CUDA driver {nccl['driver_version']}, NCCL {nccl['version']} in {nccl['library']}"
    )
    if not loaded:
        raise Skip(f"torch {version} loads no libnccl; {found}")
    assert os.path.samefile(loaded, nccl["library"]), f"torch loads {loaded}; {found}"
    return f"torch {version}, {found}"


@case
def shared_gpu_is_refused(machine):
    result = machine.run("--nproc", 2, "--devices", 0, "--share-gpus", "--handshake", "nccl", "true")
    assert "share one" in result.expect(69, "device").stderr, result.stderr
    return result.cause["summary"]


@case
@alone
def agreement(machine):
    sizes = sorted({2, RANKS, max(machine.gpu_count, 2)})
    return "\n".join(f"{size} ranks: {expect_agreement(machine, [MODEL] * size)}" for size in sizes)


MISMATCHES = {
    "count": ([{"name": "adapter.weight", "dtype": "float32", "shape": [4]}, *MODEL], "adapter.weight"),
    "name": (changed(2, name="classifier.weight"), "classifier.weight"),
    "order": ([MODEL[1], MODEL[0], *MODEL[2:]], "dw_conv.weight"),
    "shape": (changed(2, shape=[12, 64]), "head.weight"),
    "dtype": (changed(2, dtype="float16"), "head.weight"),
    "frozen": (changed(0, requires_grad=False), "stem.weight"),
    "stride": (changed(1, stride=[9, 1, 3, 1]), "dw_conv.weight"),
    "buffer": (changed(3, shape=[10, 128]), "bank"),
    "empty": ([], "stem.weight"),
}
for number, (name, (odd, tensor)) in enumerate(MISMATCHES.items()):
    CASES[f"mismatch-{name}"] = functools.partial(
        expect_mismatch, odd_rank=number % RANKS, odd=odd, tensor=tensor
    )


@case
def mismatch_in_the_last_of_many(machine):
    usual = many_tensors(20_000)
    odd = [*usual[:-1], {**usual[-1], "dtype": "bfloat16"}]
    return expect_mismatch(machine, 1, odd, odd[-1]["name"], usual)


@case
def one_rank_starts_no_nccl(machine):
    assert machine.run_ranks(1, "true").expect(0).handshake["transport"] == "host"


def on_two_nodes(machine, *args, env=None):
    """Two nodes of one rank each get the default handshake over NCCL, even on one GPU. Returns the head's."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        nodes = (
            "--nnodes",
            2,
            "--nproc",
            1,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            holder.getsockname()[1],
        )
    env = {"CHECK_SEPARATE_HOSTS": 1, **(env or {})}
    jobs = [machine.start(*nodes, "--node-rank", node, *args, env=env) for node in (0, 1)]
    head, _ = (machine.finish(job).expect(0) for job in jobs)
    return head


@case
@alone
def settings_that_fail_are_replaced(machine):
    result = on_two_nodes(machine, "true", env={"NCCL_NET": "Missing"})
    assert "it passed" in result.stderr, result.stderr
    return f"{result.seconds:.1f} s"


@case
@alone
def restart_starts_no_nccl(machine):
    result = on_two_nodes(
        machine, "--max-restarts", 1, "sh", "-c", "exit $((1 - TORCHELASTIC_RESTART_COUNT))"
    )
    assert result.report["attempt"] == 1 and result.handshake["nccl_skipped"], result.handshake


@case
def sums_of_every_dtype(machine):
    always = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64"]
    newer = ["float8_e4m3fn", "float8_e5m2"]
    layout = [
        {"name": f"a_{dtype}", "dtype": dtype, "shape": [4], "requires_grad": "float" in dtype}
        for dtype in [*always, *newer, "int16"]
    ]
    result = shake(machine, [layout] * RANKS).expect(0)
    reduced = result.handshake["nccl"]["reduced"]
    assert set(always) <= set(reduced) and "a_int16" in result.stderr, f"{reduced}\n{result.stderr}"
    assert all((dtype in reduced) != (f"a_{dtype}" in result.stderr) for dtype in newer), result.stderr
    return f"{', '.join(reduced)}\n{timings(result)}"


def expect_contained(machine, call, signo):
    healthy = machine.run_ranks(RANKS, "--handshake", "nccl", "true").expect(0)
    folder = machine.directory / "library"
    folder.mkdir()
    (folder / "libnccl.so.2").symlink_to(healthy.handshake["nccl"]["library"])
    env = {
        "LD_LIBRARY_PATH": ":".join(filter(None, [str(folder), machine.env.get("LD_LIBRARY_PATH")])),
        "TRAP_CALL": call,
        "TRAP_RANK": 1,
        "TRAP_SIGNAL": int(signo),
    }
    timeout = round(5 + 2 * healthy.seconds)
    trap = ("--nccl-library", BUNDLE / "bin" / "nccl_trap.so", "--handshake-timeout", timeout)
    result = machine.run_ranks(RANKS, "--handshake", "nccl", *trap, "true", env=env).expect(69, "device")
    # A rank that has stopped inside a collective looks like those that wait for it.
    assert result.cause["ranks"] in ([[1]] if signo == signal.SIGKILL else [[1], []]), result.stderr
    assert signo == signal.SIGKILL or "timed out" in result.stderr, result.stderr
    assert result.seconds < 2 * timeout + 10, f"took {result.seconds:.0f} s with a deadline of {timeout} s"
    return result.cause["summary"]


for name, call in (("init", "ncclCommInitRank"), ("collective", "ncclAllReduce")):
    CASES[f"killed-in-{name}"] = functools.partial(expect_contained, call=call, signo=signal.SIGKILL)
    CASES[f"stopped-in-{name}"] = functools.partial(expect_contained, call=call, signo=signal.SIGSTOP)


@case
@alone
def program_inherits_nothing(machine):
    program = ("sh", "-c", "ulimit -n; ls /proc/$$/fd; env | grep -E '^NCCL_(COMM|DEBUG)' | sort")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(900, hard), hard))
    try:
        after, without = (machine.run_ranks(1, "--handshake", mode, *program) for mode in ("nccl", "off"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert after.expect(0).stdout == without.expect(0).stdout, f"{after.stdout!r} != {without.stdout!r}"


@case
def masks_read_as_the_driver_reads_them(machine):
    masks = ["", "0", "0,0", "0,-1", "1", "0x", "0,99,1"]
    for (uuid,) in (machine.nvidia_smi("--query-gpu=uuid") or [])[:1]:
        masks += [uuid, uuid[:12], f"0,{uuid}", f"{uuid},0", f"{uuid},{uuid}"]
    for mask in masks:
        env = {"CUDA_VISIBLE_DEVICES": mask}
        ours = machine.run("--nproc", "gpu", "--handshake", "off", "echo", "rank", env=env).stdout.count(
            "rank"
        )
        drivers = machine.count_gpus(env)
        assert ours == drivers, f"with {mask!r} gpurun sees {ours} GPUs and the driver {drivers}"
    return f"{len(masks)} masks"


@case
def gpus_are_those_of_nvidia_smi(machine):
    rows = machine.nvidia_smi("--query-gpu=uuid,name")
    if rows is None or "CUDA_VISIBLE_DEVICES" in machine.env:
        raise Skip("it needs nvidia-smi, and CUDA_VISIBLE_DEVICES unset")
    for uuid, name in rows:
        plan = machine.run("--dry-run", "--devices", uuid, "true")
        assert plan.status == 0 and name in plan.stdout + plan.stderr, plan.stdout + plan.stderr
    return f"{len(rows)} of them"


@case
@alone
def doctor(machine):
    text = machine.output_of(machine.gpurun, "doctor", "--json")
    assert text, f"it finds a problem; run {machine.gpurun} doctor"
    (machine.directory / "doctor.json").write_text(text)
    answer = json.loads(text)
    facts = answer["facts"]
    assert len(facts["gpus"]) == machine.gpu_count and facts["handshake"]["transport"] == "nccl", text
    for uuid, total, driver in machine.nvidia_smi("--query-gpu=uuid,memory.total,driver_version") or []:
        sizes = [f"{gpu['total_bytes'] >> 20} MiB" for gpu in facts["gpus"] if gpu["uuid"] == uuid]
        assert sizes in ([], [total]) and facts["driver"]["version"] == driver, text
    return "\n".join(f"{each['level']} {each['topic']}: {each['summary']}" for each in answer["findings"])


@case
def full_gpu_names_its_holders(machine):
    # The watcher looks once a second, and the second tensor fits on no GPU.
    program = (
        "import time, torch; x = torch.ones(9).cuda(); time.sleep(3); torch.empty(1 << 40, device='cuda')"
    )
    cause = machine.run_ranks(1, sys.executable, "-c", program).expect(1, "oom", [0]).cause
    assert cause.get("gpu_memory"), f"the watcher has said nothing\n{cause['detail']}"
    processes = cause["gpu_memory"]["processes"]
    if not any(process.get("rank") == 0 for process in processes):
        raise Skip(f"NVML does not give this container's pids, so no fault would stop a job: {processes}")
    return str(processes)


@case
@alone
def watcher_cost(machine):
    def rate(*options):
        return int(machine.run_ranks(1, *options, sys.executable, "-c", LAUNCH_LOOP).expect(0).stdout)

    return f"{rate():,} launches a second, and {rate('--gpu-watch', 'off'):,} with --gpu-watch off"


def expect_cold_start(machine, statement):
    (machine.directory / "eager.py").write_text(statement)
    (machine.directory / "count.py").write_text(f"import eager{COUNT_GPUS}")
    result = machine.run_ranks(1, "--preload", "eager", "count.py").expect(0)
    assert "importing eager starts CUDA; starting cold" in result.stderr, result.stderr
    assert int(result.stdout) == machine.gpu_count, f"the rank sees {result.stdout.strip()} GPUs"


for name, statement in (
    ("driver", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"),
    ("torch", "import torch; torch.cuda.is_available()"),
):
    CASES[f"preload-cold-after-{name}"] = functools.partial(expect_cold_start, statement=statement)
