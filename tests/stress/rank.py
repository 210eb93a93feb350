"""The twin of rank.sh, for jobs that need the guard or --preload."""

import os
import signal
import sys
import time

ATTEMPT, RANK = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
CHATTER = {"line": f"rank {RANK}\n", "unfinished": "step 1\rstep 2", "flood": f"{RANK:>40000}\n" * 8}
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
WORK, SAVES = os.environ["CHAOS_WORK"], os.environ["CHAOS_SAVES"]
ON_STOP = {"save": lambda *_: os._exit(0), "fail": lambda *_: os._exit(9), "ignore": signal.SIG_IGN}


def note(moment):
    with open(os.environ["CHAOS_JOURNAL"], "a") as journal:
        print(moment, ATTEMPT, RANK, os.getpid(), os.environ["TORCHELASTIC_ERROR_FILE"], file=journal)


def fails_by(way):
    planned = f"{ATTEMPT}:{RANK}:{way}" in os.environ["CHAOS_FAILURES"].split()
    if planned:
        note("fail")
    return planned


def save(once_begun=lambda: None):
    with open(f"{SAVES}/{ATTEMPT}.{RANK}", "wb", buffering=0) as file:
        file.write(bytes(1 << 17))
        note("saving")
        once_begun()
        for _ in range(7):
            time.sleep(0.1)
            file.write(bytes(1 << 15))
    note("saved")


def save_and_exit(*_):
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    save()
    os._exit(0)


signal.signal(signal.SIGUSR1, lambda *_: None)
if handler := save_and_exit if WORK == "handler" else ON_STOP.get(os.environ["CHAOS_ON_STOP"]):
    for signo in STOP_SIGNALS:
        signal.signal(signo, handler)
if os.environ["CHAOS_LEFTOVER"] == "child":
    os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
elif os.environ["CHAOS_LEFTOVER"] == "daemon":
    os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setsid=True, setsigmask=[signal.SIGTERM])
if WORK != "midway" or f" {ATTEMPT}:0:" in " " + os.environ["CHAOS_FAILURES"]:
    note("up")
elif RANK == "0":
    save(lambda: note("up"))
else:
    while not os.path.exists(f"{SAVES}/{ATTEMPT}.0"):
        time.sleep(0.01)
    time.sleep(0.05)
    note("up")

# A signal cuts a long write short, and print under -u would drop the rest.
unwritten = CHATTER.get(os.environ["CHAOS_CHATTER"], "").encode()
while unwritten:
    unwritten = unwritten[os.write(1, unwritten) :]
if fails_by("exit"):
    sys.exit(10 + int(RANK))
if fails_by("crash"):
    os.kill(os.getpid(), signal.SIGSEGV)
if fails_by("raise"):
    raise ValueError("chaos")
with open(os.environ["CHAOS_GATE"], "rb", buffering=0) as gate:
    gate.read(1)
if WORK == "upload":
    twin = os.path.join(os.path.dirname(__file__), "rank.sh")
    os.posix_spawn(twin, [twin, "upload"], os.environ, setsid=True)
note("done")
