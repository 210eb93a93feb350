"""Faults of the network at the default --node-timeout: ./dev bench network

Each trial has two hosts in namespaces of its own, and all run side by side. It needs root.
"""

import os
import signal
import sys
import time
from pathlib import Path

from network import Network, missing_requirement
from process_tree import supervisor_of
from trials import private_launcher, run_all

NOTICE_SECONDS = 30
BORNE_SECONDS = 10
LONG_PAUSE_SECONDS = 60
HOLD = ("sh", "-c", "echo up; until [ -e release ]; do sleep 0.5; done")


def seconds_to_loss(jobs):
    started = time.monotonic()
    kinds = {job.finish().verdict[0] for job in jobs}
    seconds = time.monotonic() - started
    return f"{' '.join(kinds)} after {seconds:.1f} s", kinds == {"node-lost"} and seconds < NOTICE_SECONDS


def survival(launcher, jobs):
    time.sleep(NOTICE_SECONDS - BORNE_SECONDS)
    launcher.write("release", "")
    has_survived = all(job.finish().status == 0 for job in jobs)
    return "the job goes on" if has_survived else "the job was stopped", has_survived


def partition(_launcher, hosts, jobs):
    hosts[1].cut_off()
    return seconds_to_loss(jobs)


def outage(launcher, hosts, jobs):
    hosts[1].cut_off()
    time.sleep(BORNE_SECONDS)
    hosts[1].reconnect()
    return survival(launcher, jobs)


def pause(nodes, seconds):
    def fault(launcher, _hosts, jobs):
        supervisors = [supervisor_of(jobs[node]) for node in nodes]
        for signo, wait in ((signal.SIGSTOP, seconds), (signal.SIGCONT, 0)):
            for supervisor in supervisors:
                os.kill(supervisor, signo)
            time.sleep(wait)
        return survival(launcher, jobs)

    return fault


def slow_link(launcher, hosts, jobs):
    for host in hosts:
        host.slow_down("8kbit")
    time.sleep(BORNE_SECONDS)
    return survival(launcher, jobs)


def quiet(launcher, _hosts, jobs):
    statistics = Path(f"/proc/{supervisor_of(jobs[0])}/schedstat")
    time.sleep(1)
    before = int(statistics.read_text().split()[0])
    time.sleep(NOTICE_SECONDS)
    spent = int(statistics.read_text().split()[0]) - before
    launcher.write("release", "")
    return f"{spent / 1e3 / NOTICE_SECONDS:.0f} µs of the head's CPU a second", jobs[0].finish().status == 0


FAULTS = {
    "None": quiet,
    "A partition": partition,
    f"An outage of {BORNE_SECONDS} s": outage,
    f"The head pauses for {LONG_PAUSE_SECONDS} s": pause([0], LONG_PAUSE_SECONDS),
    f"The other node pauses for {LONG_PAUSE_SECONDS} s": pause([1], LONG_PAUSE_SECONDS),
    f"Both pause for {NOTICE_SECONDS} s": pause([0, 1], NOTICE_SECONDS),
    "A link of 8 kbit/s": slow_link,
}


def trial(fault):
    with private_launcher() as launcher:
        network = Network(launcher)
        try:
            hosts = network.add_hosts(2)
            flags = ("--nnodes", 2, "--master-addr", hosts[0].address)
            jobs = [host.start(*flags, "--node-rank", rank, *HOLD) for rank, host in enumerate(hosts)]
            for job in jobs:
                job.wait_for("up\n")
            return fault(launcher, hosts, jobs)
        finally:
            network.close()


if reason := missing_requirement():
    print(f"Skipped: it {reason}.")
    sys.exit()
outcomes = run_all(trial, FAULTS.values(), len(FAULTS))
print("| Fault | Outcome |\n|---|---|")
for title, (text, is_met) in zip(FAULTS, outcomes, strict=True):
    print(f"| {title} | {text}{'' if is_met else ' (missed)'} |")
sys.exit(not all(is_met for _, is_met in outcomes))
