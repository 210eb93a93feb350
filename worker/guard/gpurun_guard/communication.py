"""Tells the supervisor that the rank may work with the others without torch's process groups.

Ranks that show no sign of that, and never call init_process_group, get a warning that each ran on its own.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from gpurun_guard import core

_LIBRARIES = ("cupyx.distributed", "horovod", "jax", "mpi4py", "paddle", "torch_xla", "torchcomms")
_is_noted = False


def _tell() -> None:
    if _is_noted:
        core.send({"type": "communicates"})


def note(*_: object) -> None:
    global _is_noted
    if not _is_noted:
        _is_noted = True
        _tell()


def _hook_rpc(api: ModuleType) -> None:
    original = getattr(api, "_init_rpc_states", None)
    if original is None:
        return

    @functools.wraps(original)
    def init_rpc_states(*arguments: Any, **keywords: Any) -> Any:
        note()
        return original(*arguments, **keywords)

    vars(api)["_init_rpc_states"] = init_rpc_states


def install() -> None:
    core.on_thread_start(_tell)
    core.after_import("torch.distributed.rpc.api", _hook_rpc)
    for library in _LIBRARIES:
        core.after_import(library, note)
