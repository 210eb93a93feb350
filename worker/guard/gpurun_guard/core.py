"""What the guard offers to its feature modules: hooks, messages and declared waits.

A feature module has an `install()`, which is called once, in the process that speaks for the rank. Its
hooks are inherited by forked children such as DataLoader workers, so each should begin with `if not
core.active()`. A callback that is registered here may raise: that costs one warning for the job, and
the callback is not called again. Hooks that a feature puts into torch itself use `contained()`.
What the script's signal handlers raise is never contained: see signals.py.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

from gpurun_guard import frames, imports, signals
from gpurun_guard.link import Link, encode, open_link
from gpurun_guard.link import Message as Message

PROBE_SECONDS = 1.0
_WELCOME_SECONDS = 30.0
_START_SECONDS = 30.0
_EXIT_SECONDS = 5.0
_EXIT_TRIES = 8


class Settings(NamedTuple):
    """The value of _GPURUN_GUARD, as launcher/mechanisms/ranks/listener.c writes it."""

    address: str
    attempt: int
    rank: int
    world_size: int
    mode: str  # "on" or "warn"
    repair_strides: bool
    layout_output: str | None


class _Request:
    def __init__(self, accepts: Callable[[Message], bool]) -> None:
        self.accepts = accepts
        # Unlike threading.Event it is all C, so a signal handler's exception cannot leave its lock astray.
        self.replies: queue.SimpleQueue[Message | None] = queue.SimpleQueue()


class _Process:
    """The state that a forked child must not inherit."""

    def __init__(self) -> None:
        self.link: Link | None = None
        self.joined = False
        self.thread: int | None = None
        self.busy = threading.Lock()  # Held while the guard's thread runs a callback.
        self.requests: list[_Request] = []
        self.waits: dict[object, dict[str, Any]] = {}


_process = _Process()
_settings: Settings | None = None
_handlers: dict[str, Callable[[Message], None]] = {}
_probe_callbacks: list[Callable[[], None]] = []
_start_callbacks: list[Callable[[], None]] = []
_joining_callbacks: list[Callable[[], None]] = []
_world_callbacks: list[Callable[[], None]] = []
_warned: set[str] = set()


def settings() -> Settings:
    """The job's settings for this rank."""
    global _settings
    if _settings is None:
        _settings = Settings(**json.loads(os.environ["_GPURUN_GUARD"]))
    return _settings


def active() -> bool:
    """Whether this process speaks for the rank, and the supervisor is there to hear it."""
    return _process.link is not None


def joined() -> bool:
    """Whether the guard is active and torch's default process group is the job's own.

    Only then are torch's global ranks the job's ranks. A script may well build a world of another size.
    """
    return active() and _process.joined


def supervisor_pid() -> int:
    """0 if the guard is not active, or is in another pid namespace."""
    return _process.link.peer if _process.link is not None else 0


def guard_thread() -> int | None:
    """The identifier of the guard's thread, to leave it out of sys._current_frames()."""
    return _process.thread


def send(body: dict[str, Any], attachment: bytes = b"") -> bool:
    """Sends a message from any thread. Returns False, and does nothing, if the guard is not active."""
    link = _process.link
    if link is None:
        return False
    frame = encode(Message(body, attachment))
    try:
        return link.send(frame)
    except OSError:
        signals.pass_on()
        _drop(link)
        return False


def request(
    body: dict[str, Any],
    attachment: bytes = b"",
    *,
    reply_type: str,
    accepts: Callable[[Message], bool] | None = None,
    timeout: float | None = None,
) -> Message | None:
    """Sends a message, and waits for the next one of `reply_type` that `accepts` (if given) agrees to.

    Returns None after `timeout` seconds, or when the supervisor is gone. Signal handlers run during the
    wait. It must not be called on the guard's thread.
    """
    pending = _Request(lambda reply: reply.body["type"] == reply_type and (not accepts or accepts(reply)))
    requests = _process.requests
    requests.append(pending)
    try:
        return pending.replies.get(timeout=timeout) if send(body, attachment) else None
    except queue.Empty:
        signals.pass_on()
        return None
    finally:
        requests.remove(pending)


def warn(text: str) -> None:
    """Prints a one-line warning, once for the whole job however many ranks send the same text."""
    if text not in _warned:
        _warned.add(text)
        send({"type": "warning", "text": text})


class contained:
    """`with contained("the layout check"):` turns an Exception in the block into one warning."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.failed = False

    def __enter__(self) -> contained:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or signals.raised_by_handler(error):
            return False
        self.failed = True
        with signals.suppress(Exception):
            reason = f"{type(error).__name__}: {error}"[:200]
            warn(f"{self.what} failed inside gpurun's guard, and the job goes on without it ({reason})")
        return True


def finish(what: str, action: Callable[[], object]) -> None:
    """Runs `action`, contained, after the script has ended, and again if a signal handler interrupts it.

    No code of the script is left to catch the handler's exception, so that is only printed.
    """
    for _ in range(_EXIT_TRIES):
        try:
            with contained(what):
                action()
            return
        except Exception as error:
            with contextlib.suppress(Exception):
                sys.stderr.write(f"Exception ignored in a signal handler: {type(error).__name__}: {error}\n")


def _contain(callback: Callable[..., None]) -> Callable[..., None]:
    feature = str(getattr(callback, "__module__", "")).rpartition(".")[2]
    scope = contained(f"the {feature} check")

    def run(*arguments: object) -> None:
        if not scope.failed:
            with scope:
                callback(*arguments)

    return run


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback` with the module of that name: now if it is loaded, else once its code has run.

    The module's parents may be half imported at that point, `torch` among them.
    """
    imports.when_imported(name, _contain(callback))


def on_message(kind: str, handler: Callable[[Message], None]) -> None:
    """Has the guard's thread call `handler` for each message of that type that is no reply to `request`."""
    _handlers[kind] = _contain(handler)


def on_probe(callback: Callable[[], None]) -> None:
    """Has the guard's thread call `callback` every PROBE_SECONDS. It holds the GIL, so it must be quick."""
    _probe_callbacks.append(_contain(callback))


@contextlib.contextmanager
def waiting_for(ranks: Iterable[int], purpose: str) -> Iterator[None]:
    """Declares that this rank waits, at the user's current line, until all these global ranks do the same.

    `ranks` may include this rank. `purpose` completes "waits in ...", as in "the DistributedDataParallel
    constructor"; ranks that declare the same purpose and ranks are waiting in the same place.
    """
    key = object()
    waits = _process.waits
    at = frames.user_line()
    try:
        waits[key] = {"purpose": purpose, "ranks": sorted({*ranks, settings().rank}), "at": at}
        yield
    finally:
        waits.pop(key, None)


# The rest is for the guard's own machinery.


def declared_waits() -> list[dict[str, Any]]:
    return list(_process.waits.values())


def repeat_warnings() -> None:
    """Sends those that were given before the guard was active, as in the preloader."""
    for text in sorted(_warned):
        send({"type": "warning", "text": text})


def on_thread_start(callback: Callable[[], None]) -> None:
    """Has the guard's thread call `callback` first of all, in each process that speaks for the rank.

    The script waits meanwhile, so it cannot fork, close descriptors or set signal handlers in between.
    """
    _start_callbacks.append(_contain(callback))


def on_world_change(callback: Callable[[], None]) -> None:
    """Calls `callback` when the default process group has been made, and when it is being destroyed."""
    _world_callbacks.append(_contain(callback))


def on_joining(callback: Callable[[], None]) -> None:
    """Calls `callback` within init_process_group, before that waits for the other ranks."""
    _joining_callbacks.append(_contain(callback))


def begin_joining() -> None:
    for callback in _joining_callbacks if active() else ():
        callback()


def set_joined(value: bool) -> None:
    _process.joined = value
    for callback in _world_callbacks if active() else ():
        callback()


def connect(claim: bool) -> bool:
    """Asks to speak for the rank. With `claim`, this process displaces one that has no process group."""
    link = None
    try:
        link = open_link(settings().address)
        hello = {"type": "hello", "rank": settings().rank, "attempt": settings().attempt, "claim": claim}
        link.send(encode(Message(hello)))
        if link.receive(_WELCOME_SECONDS) is not None:
            _process.link, link = link, None
    except OSError:
        signals.pass_on()  # Otherwise another process speaks for the rank, or the job is over.
    finally:
        if link is not None:
            link.close()
    return active()


def start_thread() -> None:
    """The thread is unknown to `threading`, so that a script that joins all its threads still ends."""
    link = _process.link
    if link is None:
        return
    started: queue.SimpleQueue[None] = queue.SimpleQueue()
    # Signals are the script's: one that the kernel gave to this thread would not wake the main one.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        _process.thread = _thread.start_new_thread(_serve, (_process, link, started))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    # gevent and eventlet start a greenlet instead, which cannot run while this thread waits.
    if isinstance(_thread.start_new_thread, BuiltinFunctionType):
        with signals.suppress(queue.Empty):
            started.get(timeout=_START_SECONDS)


def step_aside(reason: str) -> None:
    warn(f"{reason}, and the job goes on without it")
    send({"type": "aside"})
    disconnect()


def disconnect() -> None:
    if _process.link is not None:
        _drop(_process.link)


def park_thread() -> None:
    """Keeps the thread out of torch for good: Python ends it abruptly at exit, which C++ frames abort on."""
    finish("stopping the thread", lambda: _process.busy.acquire(timeout=_EXIT_SECONDS))


def forget_parent() -> None:
    """Runs in a forked child, which is not the rank."""
    global _process, _settings
    if _process.link is not None:
        _process.link.close()
    _process = _Process()
    if "_GPURUN_GUARD" in os.environ:
        _settings = None


def _drop(link: Link) -> None:
    if _process.link is link:
        _process.link = None
        for pending in list(_process.requests):
            pending.replies.put(None)
    link.close()


def _dispatch(process: _Process, message: Message) -> None:
    for pending in list(process.requests):
        if pending.replies.empty() and pending.accepts(message):
            pending.replies.put(message)
            return
    handler = _handlers.get(message.body["type"])
    if handler is not None:
        with process.busy:
            handler(message)


def _serve(process: _Process, link: Link, started: queue.SimpleQueue[None]) -> None:
    next_probe = time.monotonic() + PROBE_SECONDS
    with contained("the connection to gpurun"), contextlib.suppress(OSError):
        for callback in _start_callbacks:
            callback()
        started.put(None)
        while True:
            message = link.receive(next_probe - time.monotonic())
            if message is not None:
                _dispatch(process, message)
            if time.monotonic() >= next_probe:
                with process.busy:
                    for callback in _probe_callbacks:
                        callback()
                next_probe = time.monotonic() + PROBE_SECONDS
    _drop(link)
