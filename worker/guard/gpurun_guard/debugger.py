"""Lets one rank's pdb at a time read the terminal. Two that read at once would share out the keystrokes."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpurun_guard import core, signals

_INPUT = 0


def _wait_for_turn(debugger: Any) -> None:
    """The lock belongs to the process, so it ends with the rank and does not keep out a nested debugger."""
    try:
        fcntl.lockf(_INPUT, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        signals.pass_on()
        fcntl.lockf(_INPUT, fcntl.LOCK_EX)
        debugger.message(f"gpurun: rank {core.settings().rank} has the terminal")
        debugger.print_stack_entry(debugger.stack[debugger.curindex])


@contextlib.contextmanager
def _turn(debugger: Any) -> Iterator[None]:
    # A remote debugger reads a socket of its own.
    takes_turns = getattr(debugger, "use_rawinput", False) and os.isatty(_INPUT)
    try:
        if takes_turns:
            with signals.suppress(Exception):
                _wait_for_turn(debugger)
        yield
    finally:
        if takes_turns:
            with signals.suppress(OSError):
                fcntl.lockf(_INPUT, fcntl.LOCK_UN)


def _hook(pdb: ModuleType) -> None:
    """A turn ends whenever the rank runs on, also for one line: that line may wait for the other ranks."""
    original = getattr(getattr(pdb, "Pdb", None), "_cmdloop", None)
    if original is None:
        return

    @functools.wraps(original)
    def read_commands(debugger: Any) -> Any:
        with _turn(debugger):
            return original(debugger)

    pdb.Pdb._cmdloop = read_commands


def install() -> None:
    core.after_import("pdb", _hook)
