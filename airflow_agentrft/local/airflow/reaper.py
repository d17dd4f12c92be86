"""Ends a `ProcessGroup`. It runs as a process of its own, so that it works even when the owner is killed outright.

Standard input has one line for each process to end: its id, its start time and the signal that it prefers, or 0.
An empty line, or the end of input, sets it off.
"""

import os
import shutil
import sys
import time
from contextlib import suppress

import psutil


def family(leader: int, started: float) -> list[psutil.Process]:
    """The living processes in a leader's session, orphans included, and its descendants in other sessions."""
    members = set()
    with suppress(psutil.Error):
        process = psutil.Process(leader)
        if abs(process.create_time() - started) > 2:
            return []  # Another process has the id by now.
        members.update(process.children(recursive=True))
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader:
                members.add(psutil.Process(pid))
    return [member for member in members if is_alive(member)]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end(leader: int, started: float, polite_signal: int = 0) -> None:
    members = family(leader, started)
    if polite_signal and members:
        with suppress(OSError):
            os.kill(leader, polite_signal)
        _wait(members, seconds=30)
    while members := [*filter(is_alive, members), *family(leader, started)]:
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        _wait(members, seconds=1)


def _wait(members: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.02)


def main(directory: str) -> None:
    entries = [line.split() for line in iter(lambda: sys.stdin.readline().strip(), "")]
    for leader, started, polite_signal in reversed(entries):
        end(int(leader), float(started), int(polite_signal))
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
