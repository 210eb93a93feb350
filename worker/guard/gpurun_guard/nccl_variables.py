"""Tells the supervisor with which variables the script uses NCCL. It asks only if its own gave wrong data."""

from __future__ import annotations

import atexit
import os
import sys

from gpurun_guard import core, loaded_torch

_is_asked = False


def _uses_nccl() -> bool:
    """A group for "cpu:gloo,cuda:nccl" may never see a GPU."""
    cuda = sys.modules.get("torch.cuda")
    groups = list(loaded_torch.c10d()._pg_map)
    backends = [loaded_torch.backend_of(group) for group in groups]
    has_group = any("nccl" in backend or backend == "undefined" for backend in backends)
    return has_group and getattr(cuda, "_initialized", False)


def _answer() -> None:
    global _is_asked
    if not _is_asked or not core.active() or not _uses_nccl():
        return
    _is_asked = False
    variables = {
        name.decode(errors="replace"): value.decode(errors="replace")
        for name, value in dict(os.environb).items()
        if name.startswith((b"NCCL_", b"CUDA_"))
    }
    core.send({"type": "nccl-variables", "variables": variables})


def _take_question(_: core.Message) -> None:
    global _is_asked
    _is_asked = True


def _answer_at_the_end() -> None:
    if not core.joined():
        _answer()


def install() -> None:
    # Not as soon as the group is made: NCCL reads its variables at the first collective.
    core.on_message("nccl-question", _take_question)
    core.on_probe(_answer)
    core.on_world_change(_answer_at_the_end)
    atexit.register(core.finish, "the nccl_variables check", _answer)
