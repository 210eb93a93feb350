"""Gives each init_process_group and init_rpc keys of its own in the job's store.

The store outlasts a default process group, and torch uses the same keys for the next one. A rank could then
read the address that another had in the last group, and fail. So the store counts how often each rank has
joined a world of each size, and the tries that have failed since. The counts are in the store and not in the
rank, since the next group may be that of the rank's next script.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpurun_guard import core, signals, store

_joining: list[tuple[Any, str]] = []  # The store and the counter of the init_process_group in progress.


def _current_try(shared: Any, key: str, rank: int) -> int:
    """A rank that has been in the latest try begins another, and a late rank joins the latest."""
    number = shared.add(key, 0)
    while shared.add(f"{key}/{number}/{rank}", 1) > 1:
        number = int(shared.compare_set(key, str(number), str(number + 1)))
    return int(number)


def _enter(prefix_store: Any, found: tuple[Any, int, int]) -> tuple[Any, int, int]:
    shared, rank, world_size = found
    if not store.is_jobs_port(getattr(shared, "port", None)):
        return found
    counter = f"gpurun/joins/{world_size}/{rank}"
    joins = shared.add(counter, 0)
    generation = f"{joins}.{_current_try(shared, f'gpurun/tries/{world_size}/{joins}', rank)}"
    _joining[:] = [(shared, counter)]
    # The first group has torch's own keys, so that a process without a guard can be a member.
    size = b"%d" % world_size
    if generation == "0.0" and shared.compare_set("gpurun/first_world_size", "", size.decode()) == size:
        return found
    return prefix_store(f"gpurun/{world_size}/{generation}", shared), rank, world_size


def note_joined() -> None:
    """A failed init_process_group is not counted, so a rank that tries again meets the late ones."""
    while _joining:
        shared, counter = _joining.pop()
        with signals.suppress(RuntimeError):  # A store that is gone has no stale keys.
            shared.add(counter, 1)


def _hook_rpc(prefix_store: Any, rpc: ModuleType) -> None:
    """torch numbers the calls of init_rpc, but each of a rank's scripts begins at 0."""
    original = getattr(rpc, "_init_rpc_backend", None)
    if original is None:
        return

    @functools.wraps(original)
    def init_backend(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **keywords)
        given = call.arguments
        # A group without a size takes members at any time.
        if given.get("world_size") and given.get("store") is not None:
            number = _current_try(given["store"], "gpurun/tries", given.get("rank", -1))
            if number > 0:
                given["store"] = prefix_store(f"gpurun/{number}", given["store"])
        return original(*call.args, **call.kwargs)

    vars(rpc)["_init_rpc_backend"] = init_backend


def hook(c10d: ModuleType) -> None:
    original = c10d.rendezvous
    enter = functools.partial(_enter, c10d.PrefixStore)

    @functools.wraps(original)
    def rendezvous(*arguments: Any, **keywords: Any) -> Iterator[tuple[Any, int, int]]:
        _joining.clear()
        # Unlike a generator, map has no frame on the stack while torch connects.
        return map(enter, original(*arguments, **keywords))

    vars(c10d)["rendezvous"] = rendezvous
    core.after_import("torch.distributed.rpc", functools.partial(_hook_rpc, c10d.PrefixStore))
