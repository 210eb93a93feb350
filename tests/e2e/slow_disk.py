"""A disk that a test can slow down or hang: a small FUSE server, mounted only where the job sees it."""

import contextlib
import errno
import os
import select
import struct
import subprocess
import threading
import time

from harness import GPURUN

LOOKUP, FORGET, GETATTR, SETATTR, MKDIR, UNLINK, RMDIR, RENAME = 1, 2, 3, 4, 9, 10, 11, 12
OPEN, WRITE, RELEASE, FLUSH, INIT, CREATE, INTERRUPT, BATCH_FORGET = 14, 16, 18, 25, 26, 35, 36, 42
REQUEST = struct.Struct("<IIQQ16x")
DIRECT_IO = 1
BIG_WRITES = 1 << 5
MAX_WRITE = 1 << 17


def can_mount():
    return os.geteuid() == 0 and subprocess.run(["unshare", "-m", "true"], check=False).returncode == 0


def start_after(gpurun, mounts, *args, **options):
    """Starts gpurun in a mount namespace of its own, after the shell command `mounts`."""
    script = f'{mounts} && exec "$@"'
    return gpurun.start("-m", "bash", "-c", script, "bash", GPURUN, *args, program="unshare", **options)


class SlowDisk:
    """The job's `path` shows `backing`. A request that is held has been read, so not even SIGKILL ends it."""

    def __init__(self, gpurun):
        self.gpurun = gpurun
        self.path = gpurun.directory / "disk"
        self.backing = gpurun.directory / "backing"
        self.path.mkdir()
        self.backing.mkdir()
        self.write_seconds = 0
        self.hangs_at = set()
        self.is_hanging = threading.Event()
        self.resumed = threading.Event()
        self.is_closing = False
        self.nodes = [None, self.backing]
        self.fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()

    def start(self, *args, **options):
        settings = f"fd={self.fd},rootmode=40000,user_id=0,group_id=0"
        mounts = f"mount -i -n -c -t fuse -o {settings} slow {self.path} && exec {self.fd}<&-"
        return start_after(self.gpurun, mounts, *args, pass_fds=[self.fd], **options)

    def hang(self, *operations):
        """From the first of these requests on, nothing is answered until `resume`."""
        self.hangs_at = set(operations)

    def resume(self):
        self.resumed.set()

    def close(self):
        self.is_closing = True
        self.resume()
        self.thread.join()
        os.close(self.fd)

    def serve(self):
        while not self.is_closing:
            try:
                request = os.read(self.fd, 2 * MAX_WRITE)
            except BlockingIOError:
                select.select([self.fd], [], [], 0.05)
                continue
            except OSError:  # Not mounted yet, or no longer.
                time.sleep(0.01)
                continue
            _, operation, unique, node = REQUEST.unpack_from(request)
            if operation in (FORGET, BATCH_FORGET, INTERRUPT):
                continue
            if operation in self.hangs_at:
                self.is_hanging.set()
                self.resumed.wait()
            try:
                error, answer = 0, self.answer(operation, self.nodes[node], request[REQUEST.size :])
            except OSError as failure:
                error, answer = -failure.errno, b""
            with contextlib.suppress(OSError):
                os.write(self.fd, struct.pack("<IiQ", 16 + len(answer), error, unique) + answer)

    def answer(self, operation, path, body):
        def named(offset, index=0):
            return os.fsdecode(body[offset:].split(b"\0")[index])

        if operation == INIT:
            return struct.pack("<IIIIHHI", 7, 22, 0, BIG_WRITES, 0, 0, MAX_WRITE)
        if operation == LOOKUP:
            return self.entry(path / named(0))
        if operation in (GETATTR, SETATTR):
            return bytes(16) + self.attributes(path)
        if operation == MKDIR:
            (path / named(8)).mkdir()
            return self.entry(path / named(8))
        if operation == CREATE:
            (path / named(16)).touch()
            return self.entry(path / named(16)) + struct.pack("<QI4x", 0, DIRECT_IO)
        if operation == OPEN:
            return struct.pack("<QI4x", 0, DIRECT_IO)
        if operation == WRITE:
            time.sleep(self.write_seconds)
            with path.open("ab") as file:
                return struct.pack("<I4x", file.write(body[40:]))
        if operation == RENAME:
            (path / named(8)).rename(path / named(8, 1))
        elif operation == UNLINK:
            (path / named(0)).unlink()
        elif operation == RMDIR:
            (path / named(0)).rmdir()
        elif operation not in (FLUSH, RELEASE):
            raise OSError(errno.ENOSYS, "not served")
        return b""

    def attributes(self, path):
        status = path.stat()
        return struct.pack("<QQ44xII20x", status.st_ino, status.st_size, status.st_mode, 1)

    def entry(self, path):
        attributes = self.attributes(path)
        if path not in self.nodes:
            self.nodes.append(path)
        return struct.pack("<Q32x", self.nodes.index(path)) + attributes
