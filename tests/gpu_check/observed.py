"""What probes.py has observed on the simulated machine, in one file for each of torch's NCCL back ends."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "observed"
BACK_ENDS = ("ProcessGroupNCCL", "nccl2")
RELEASES = ("2.11", "2.16")  # Of torch, with which they were observed.
ENVIRONMENT = {"TORCH_FR_BUFFER_SIZE": 2000}


def load(back_end):
    return json.loads((FOLDER / f"{back_end}.json").read_text())


def differences(result):
    """A line for each fact in which a result of probes.py differs from the kept one."""
    facts, kept = result["facts"], load(result["facts"]["back end"])["facts"]
    names = [name for name in {**kept, **facts} if facts.get(name) != kept.get(name)]
    return [f"{name}: {facts.get(name)} here, but {kept.get(name)} in the simulation" for name in names]
