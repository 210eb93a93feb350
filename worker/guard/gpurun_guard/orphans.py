"""Forks that become children of the supervisor: a middleman forks them and exits."""

from __future__ import annotations

import ctypes
import os
import signal
import warnings
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_POLL_MICROSECONDS = 1000


def fork(call: Callable[[], int] | None = None) -> int:
    """Python from 3.12 on, and JAX, warn of threads at a fork, even of those that stop for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (call or os.fork)()


def await_adoption(middleman: int, supervisor: int) -> bool:
    """Whether the supervisor has become the parent. If so, this process now dies with it."""
    libc = ctypes.CDLL(None)
    while os.getppid() == middleman:
        libc.usleep(_POLL_MICROSECONDS)  # Under gevent, time.sleep would run the script's greenlets.
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return os.getppid() == supervisor
