"""Prints, as one line of JSON, all that a rank can see of itself. "same" must not depend on --preload."""

import ctypes
import faulthandler
import gc
import json
import locale
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from pathlib import Path

import witness

# These name the job, and so differ between any two runs.
OF_THE_JOB = (
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "GPURUN_REPORT",
    "_GPURUN_GUARD",
    "_GPURUN_STORE",
)
MASKS = ("SigBlk", "SigIgn", "SigCgt", "SigPnd", "ShdPnd", "Umask", "Cpus_allowed_list")


def steady(variables):
    return {name: "" if name in OF_THE_JOB else value for name, value in variables.items() if name != "_"}


def parse_variables(data):
    return dict(os.fsdecode(item).split("=", 1) for item in data.split(b"\0") if item)


def describe_stream(stream):
    kinds = [type(stream).__name__, type(stream.buffer).__name__]
    modes = [stream.name, stream.mode, stream.encoding, stream.errors, stream.fileno()]
    return [*kinds, *modes, stream.isatty(), stream.seekable(), stream.line_buffering, stream.write_through]


def parent_death_signal():
    signo = ctypes.c_int()
    ctypes.CDLL(None).prctl(2, ctypes.byref(signo))
    return signo.value


def rank_of_child(queue):
    queue.put([os.environ["RANK"], sys.argv[1:], __name__])


def run_child(method):
    context = multiprocessing.get_context(method)
    queue = context.SimpleQueue()
    child = context.Process(target=rank_of_child, args=(queue,))
    child.start()
    child.join()
    return queue.get()


def python_facts():
    main = sys.modules["__main__"]
    status = dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines())
    inherited = parse_variables(subprocess.run(["env", "-0"], capture_output=True, check=True).stdout)
    return {
        "environ": steady(os.environ),
        "c_environ_agrees": inherited == dict(os.environ),
        "proc_environ": steady(parse_variables(Path("/proc/self/environ").read_bytes())),
        "types": [type(each).__qualname__ for each in (os.environ, os.environb, sys.argv)],
        "argv": [
            sys.argv,
            getattr(sys, "orig_argv", None),
            Path("/proc/self/cmdline").read_text(errors="replace"),
        ],
        "path": [sys.path, sys.executable, sys.prefix, os.getcwd()],
        "main": [main.__file__, main.__package__, type(main.__loader__).__name__, sorted(vars(main))],
        "stack": [frame.name for frame in traceback.extract_stack()],
        "flags": [
            list(sys.flags),
            sys.getrecursionlimit(),
            locale.setlocale(locale.LC_ALL),
            len(warnings.filters),
        ],
        "streams": [describe_stream(each) for each in (sys.stdin, sys.stdout, sys.stderr)],
        "held_stream": witness.STREAM is sys.stderr is sys.__stderr__,
        "input": [os.environ["RANK"] == "1" and sys.stdin.read(), witness.FILE.readline().decode()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "limits": [resource.getrlimit(limit) for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_STACK)],
        "status": [status["Name"], *(status.get(name) for name in MASKS)],
        "handlers": [str(signal.getsignal(signo)) for signo in range(1, 32)],
        "family": [os.getpgrp() == os.getpid(), Path(f"/proc/{os.getppid()}/comm").read_text()],
        "parent_death_signal": parent_death_signal(),
        "threads": [(each.name, each.native_id == os.getpid()) for each in threading.enumerate()],
        "hooks": [sys.excepthook.__qualname__, type(sys.exit).__name__, faulthandler.is_enabled()],
        "gc": [gc.isenabled(), gc.get_threshold()],
        "seeded": witness.SEEDED.random(),
        "children": [run_child(method) for method in os.environ.get("PROBE_CHILDREN", "").split()],
    }


def torch_facts(torch):
    torch.distributed.init_process_group("gloo")
    total = (torch.ones(256, 256) @ torch.ones(256, 256)).mean()
    torch.distributed.all_reduce(total)
    loader = torch.utils.data.DataLoader(
        range(4), batch_size=2, num_workers=1, multiprocessing_context="fork"
    )
    facts = {
        "total": total.item(),
        "pools": [torch.get_num_threads(), torch.get_num_interop_threads()],
        "cuda": [torch.cuda.is_initialized(), torch.cuda._is_in_bad_fork()],
        "batches": [batch.tolist() for batch in loader],
    }
    torch.distributed.destroy_process_group()
    return facts


def main():
    draws = [random.random(), witness.UNSEEDED.random()]
    same = {}
    if "torch" in sys.modules:
        import numpy
        import torch

        draws += [torch.rand(1, dtype=torch.float64).item(), numpy.random.rand()]
    same.update(python_facts())
    if "torch" in sys.modules:
        same.update(torch_facts(torch))
    own = {"rank": int(os.environ["RANK"]), "pid": os.getpid(), "is_warm": os.getpid() != witness.PID}
    sys.stdout.write(json.dumps({**own, "draws": draws, "same": same}) + "\n")


if __name__ == "__main__":
    main()
