"""Tells one long call of the main thread from a loop that is always found in the same place.

Python runs a "pending call" on the main thread as soon as that executes any bytecode. The one used here is a
function of the C library that clears a buffer, so it costs the script nothing and cannot fail.
"""

from __future__ import annotations

import sys
import time
from typing import Any

_SETTLE_SECONDS = 0.5
_SIGSET_BYTES = 128


class CallWatch:
    """It must last as long as the process, since Python may yet write to its buffer."""

    def __init__(self) -> None:
        self._ctypes: Any = sys.modules["ctypes"]  # torch has imported it.
        self._pending = self._ctypes.create_string_buffer(_SIGSET_BYTES)
        self._since: float | None = None

    def reset(self) -> None:
        """The thread has moved."""
        self._since = None

    def begin(self) -> None:
        """The thread has been found in the same place again."""
        if self._since is not None:
            return
        self._since = time.monotonic()
        if not self._pending.value:
            self._pending.value = b"1"
            clear = self._ctypes.PyDLL(None).sigemptyset
            if self._ctypes.pythonapi.Py_AddPendingCall(clear, self._pending) != 0:
                self._pending.value = b""

    def is_in_one_call(self) -> bool:
        has_lasted = self._since is not None and time.monotonic() - self._since >= _SETTLE_SECONDS
        return has_lasted and bool(self._pending.value)
