"""What gpurun must say about each job of tests/scenarios/nccl_cases.py, simulated or on a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass

LIMIT = ("--hang-timeout", 5)
SLEEPS = r"time\.sleep\(3600\)"


@dataclass(frozen=True)
class Row:
    name: str
    status: int = 0
    kind: str | None = None
    ranks: tuple[int, ...] = ()
    shows: tuple[str, ...] = ()  # Patterns that standard error must match.
    options: tuple[object, ...] = ()

    def problems(self, status, report, stderr):
        cause = report.get("cause") or {"kind": None, "ranks": []}
        verdict, wanted = (status, cause["kind"], tuple(cause["ranks"])), (self.status, self.kind, self.ranks)
        found = [f"nothing matches {text}" for text in self.shows if not re.search(text, stderr)]
        if verdict != wanted:
            found.append(f"verdict {verdict}, not {wanted}")
        if not self.kind and re.search(r"gpurun:|\[E\d", stderr):
            found.append("a message about a healthy job")
        if self.ranks and "look at the transport" in stderr:
            found.append("the transport is blamed")
        return found


def late(name, *shows):
    return Row(name, 124, "hang", (1,), (SLEEPS, *shows), LIMIT)


def deadlock(name, *shows):
    return Row(name, 124, "desync", (1,), shows)


CROSSED = ("each side waits for the other", r"rank 1 +waiting in all_reduce #\d of group 2")
DIVERGED = (r"rank 1 +waiting in all_gather #\d", r"rank 0 +waiting in all_reduce #\d, float32 \[4\]")
NO_LABEL = ("ValueError: sample 1234 has no label",)

ROWS = (
    Row("ddp-ok"),
    Row("fsdp-ok"),
    Row("ddp-crash", 1, "exception", (1,), NO_LABEL),
    Row("ddp-stride", 65, "layout", (1,), (r"0\.weight",)),
    deadlock("ddp-uneven", "rank 0 ran out of batches"),
    Row("ok"),
    Row("import-race"),
    Row("graph-capture"),
    Row("foreign-capture"),
    Row("captures-apart"),
    Row("blocking-wait"),
    Row("blocking-future", options=LIMIT),
    Row("crossed-asynchronously"),
    Row("crossed-with-gloo"),
    Row("crash", 1, "exception", (1,), NO_LABEL),
    late("late-rank", "waiting in all_reduce #2"),
    late("late-without-watchdog", "waiting in all_reduce #2"),
    late("late-for-first-use", "waiting in (all_gather|a collective) #1"),
    late("late-stage", "waiting in a batch of operations with rank 1"),
    late("late-first-stage", "waiting in a batch of operations with rank 1"),
    Row("nccl-timeout", 124, "hang", (1,), (SLEEPS, "PyTorch's timeout after waiting 8 s for rank 1")),
    Row("busy-gpu", 124, "hang", (), ("flight recorder: #2 was first issued", "NCCL's RAS"), LIMIT),
    deadlock("mismatch", *DIVERGED),
    deadlock("mismatch-without-watchdog", *DIVERGED),
    deadlock("mismatch-after-capture", *DIVERGED),
    deadlock("recorder-off", *DIVERGED),
    deadlock("first-use", "#2"),
    deadlock("crossed-groups", *CROSSED),
    deadlock("deadlock-with-gloo", "each side waits for the other"),
    deadlock("crossed-ahead", *CROSSED),
    deadlock("crossed-first-use", *CROSSED),
)
