"""Runs a command on the simulated GPU machine. `./dev simulate` prepares it, and starts this."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from backends import CURRENT, GPUS, machine_env
from harness import BUILD
from standins import Standins


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev simulate",
        description="Runs a command on the simulated GPU machine, with the built gpurun and Python in PATH.",
        allow_abbrev=False,
    )
    parser.add_argument("--torch", default=CURRENT, metavar="RELEASE", help="default: %(default)s")
    parser.add_argument("--gpus", default=GPUS, type=int, metavar="N", help="default: %(default)s")
    parser.add_argument("--fault", action="append", default=[], metavar="RULE", help="such as 1:cuInit=hang")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND", help="and its arguments")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    # Ctrl-C reaches the command by itself, and the machine must outlast it.
    signal.signal(signal.SIGINT, lambda *_: None)
    with tempfile.TemporaryDirectory(prefix="gpurun-simulate-") as directory:
        standins = Standins(Path(directory) / "standins")
        env = {**os.environ, **machine_env(standins, options.torch, options.gpus, *options.fault)}
        env["PATH"] = f"{BUILD}:{Path(sys.executable).parent}:{env['PATH']}"
        env = {name: value for name, value in env.items() if value is not None}
        try:
            status = subprocess.call(options.command, env=env)
        except OSError as error:
            sys.exit(f"dev: cannot run {options.command[0]}: {error.strerror}")
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
