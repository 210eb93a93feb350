"""What gpurun must say about each fault of tests/scenarios/ddp_faults.py, for tests and benchmarks."""

import re
from dataclasses import dataclass

from harness import ROOT

SCRIPT = ROOT / "tests" / "scenarios" / "ddp_faults.py"
RANKS = 4
EVERY_RANK = tuple(range(RANKS))
REPORT_MAX_LINES = 40
TRACEBACK = "Traceback (most recent call last)"


def line_of(code):
    """A pattern for the script's name, followed by the number of the one line that has this code."""
    (number,) = (n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if code in line)
    return rf"{SCRIPT.name}(:|\", line ){number}\b"


def sizes(*numbers):
    """A pattern for a shape or strides, in either kind of brackets."""
    return r"[(\[]" + ", ".join(map(str, numbers)) + r"[)\]]"


@dataclass(frozen=True)
class Scenario:
    name: str
    status: int
    kind: str | None = None
    ranks: tuple[int, ...] = ()
    shows: tuple[str, ...] = ()  # Patterns that standard error must match.
    options: tuple[str, ...] = ()

    @property
    def arguments(self):
        return ("--nproc-per-node", RANKS, *self.options, SCRIPT, self.name)

    def problems(self, result):
        """Each way in which a finished job differs from this row."""
        verdict = (self.kind, list(self.ranks)) if self.kind else None
        lines = result.stderr.splitlines()
        found = [f"nothing matches {text}" for text in self.shows if not re.search(text, result.stderr)]
        if result.status != self.status:
            found.append(f"exit status {result.status}, not {self.status}")
        if result.verdict != verdict:
            found.append(f"verdict {result.verdict}, not {verdict}")
        if len(lines) > REPORT_MAX_LINES:
            found.append(f"{len(lines)} lines")
        if (longest := max(map(len, lines), default=0)) > 1000:
            found.append(f"a line of {longest} characters")
        if (tracebacks := result.stderr.count(TRACEBACK)) > 1:
            found.append(f"{tracebacks} tracebacks")
        if not self.kind and "gpurun:" in result.stderr:
            found.append("a message about a healthy job")
        return found


def layout(name, rank, *shows):
    return Scenario(name, 65, "layout", (rank,), shows)


NO_LABEL = ("ValueError: sample 1234 has no label", line_of("raise ValueError"))
# Python's own text, with nothing before or between its lines.
UNTOUCHED_TRACEBACK = rf"(?m)^{re.escape(TRACEBACK)}:\n(  .*\n)+RuntimeError: shape '\[7, 7\]' is invalid"

SCENARIOS = (
    Scenario("ok", 0),
    Scenario("logged", 0, shows=(UNTOUCHED_TRACEBACK,)),
    layout("stride", 0, r"dw_conv\.weight", sizes(9, 9, 3, 1), sizes(9, 1, 3, 1)),
    layout("count", 2, r"adapter\.weight", r"\b6 (parameters|tensors)", r"\b8 (parameters|tensors)"),
    layout("shape", 3, r"head\.weight", sizes(10, 64), sizes(12, 64)),
    layout("order", 1, r"left\.weight", r"right\.weight"),
    layout("dtype", 1, r"head\.weight", "float32", "float64"),
    layout("frozen", 3, r"stem\.weight"),
    layout("buffer", 1, r"\bbank\b", sizes(10, 64), sizes(10, 128)),
    Scenario("unused", 1, "exception", EVERY_RANK, (r"aux_head\.weight",)),
    Scenario(
        "ring",
        1,
        "exception",
        EVERY_RANK,
        (line_of("= keys.T"), r"\bkeys\b.*" + sizes(16, 10), r"\bcursor\b\W+56\b"),
    ),
    Scenario("huge", 1, "exception", (2,), (r"TypeError: reduce\(\): bad arguments",)),
    Scenario("raise", 1, "exception", (2,), NO_LABEL),
    Scenario("raise-late", 1, "exception", (2,), NO_LABEL),
    Scenario("segfault", 139, "signal", (2,), ("SIGSEGV", line_of("ctypes.string_at") + ".*misbehave")),
    Scenario("killed", 137, "signal", (2,), ("SIGKILL", "(?i)OOM|out.of.memory")),
    Scenario("exit", 7, "exit", (2,), (r"status 7\b",)),
    Scenario(
        "uneven",
        124,
        "desync",
        (0,),
        ("barrier", line_of("dist.barrier()"), "broadcast|all_?reduce", line_of("loss = model(batch)")),
    ),
    Scenario("uneven-exit", 124, "desync", (0,), (r"(?i)ranks 1-3\b.*(finished|exited)",)),
    Scenario("stuck", 124, "hang", (2,), (line_of("sleep(3600)") + ".*misbehave",), ("--hang-timeout", "5")),
)
