"""Leads the script's TCPStores on MASTER_PORT to the keeper; see store_keeper.py.

Where there is no keeper, or the script has taken the port, each is constructed as the script has asked.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
import time
from types import FrameType
from typing import Any

from gpurun_guard import communication, core, frames, signals, store_keeper

WHAT = "keeping the store"

_PARAMETERS = ("host_name", "port", "world_size", "is_master")
_RENDEZVOUS = "torch.distributed.rendezvous"
_PATIENCE_SECONDS = 2.0
_FIRST_PAUSE_SECONDS = 0.002
# The pause grows with the wait, and so adds at most this share to it.
_PAUSE_SHARE = 0.1
# Beyond this, the extra connections would crowd the store's queue.
_WORLD_MAX = 256


class _Job:
    """MASTER_ADDR and MASTER_PORT, as gpurun has set them."""

    host = ""
    port = 0


def note_address() -> None:
    _Job.host, _, port = os.environ.get("_GPURUN_STORE", ":0").rpartition(":")
    _Job.port = int(port)


def is_jobs_port(port: object) -> bool:
    return _Job.port != 0 and port == _Job.port


def start_keeper() -> None:
    if _Job.port != 0 and core.settings().rank == 0:
        store_keeper.start(_Job.port)


def _stays_closed(host: str, port: int) -> bool:
    """Waits a while for the port: torch's own client sleeps for up to a second if it comes too early."""
    if core.settings().world_size > _WORLD_MAX:
        return True
    started = time.monotonic()
    while (waited := time.monotonic() - started) < _PATIENCE_SECONDS:
        try:
            # A name in bytes spares the import of the idna codec.
            address: Any = (os.fsencode(host), port)
            socket.create_connection(address, _PATIENCE_SECONDS - waited).close()
            return False
        except ConnectionRefusedError:
            signals.pass_on()
            time.sleep(max(_FIRST_PAUSE_SECONDS, _PAUSE_SHARE * waited))
        except (OSError, ValueError, OverflowError):
            signals.pass_on()
            return False  # Anything but a refusal is left for torch to meet.
    return True


def _prepare_client(host: str, caller: FrameType) -> None:
    """Rank 0 has the first say, since it may be about to bind the port itself."""
    if any(frame.f_code.co_name == "init_process_group" for frame in frames.outwards(caller)):
        _stays_closed(host, _Job.port)
        return
    is_first = core.settings().rank == 0
    if not (is_first or _stays_closed(host, _Job.port)) or store_keeper.ask(store_keeper.OPEN):
        return
    # The keeper is on another node, or rank 0 has yet to import torch.
    if host == _Job.host and core.send({"type": "store-wanted"}):
        _stays_closed(host, _Job.port)


def _keeper_serves(given: dict[str, Any], caller: FrameType) -> bool:
    """Whether a store that is about to become the server must be a client of the keeper instead."""
    host, port = given.get("host_name"), given.get("port")
    if not isinstance(host, str) or not isinstance(port, int):
        return False
    is_rendezvous = caller.f_globals.get("__name__") == _RENDEZVOUS
    if given.get("is_master"):
        # A server that the script makes itself is its own, if the port is still free.
        request = store_keeper.OPEN if is_rendezvous else store_keeper.QUERY
        return is_jobs_port(port) and store_keeper.ask(request)
    if is_jobs_port(port):
        _prepare_client(host, caller)
    elif is_rendezvous and core.active():
        _stays_closed(host, port)
    return False


def hook() -> None:
    store_class = store_keeper.store_class()
    original = store_class.__init__

    @functools.wraps(original)
    def construct(self: object, *arguments: Any, **keywords: Any) -> None:
        with core.contained(WHAT):
            communication.note()
            if _keeper_serves({**dict(zip(_PARAMETERS, arguments)), **keywords}, sys._getframe(1)):
                if "is_master" in keywords:
                    keywords["is_master"] = False
                else:
                    position = _PARAMETERS.index("is_master")
                    arguments = (*arguments[:position], False, *arguments[position + 1 :])
        try:
            original(self, *arguments, **keywords)
        except Exception as error:
            # Keeps this frame out of the script's traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    store_class.__init__ = construct
