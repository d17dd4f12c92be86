"""Judges chunks on several cores, where the worker allows child processes."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import starmap
from pathlib import Path

from airflow_agentrft.datasets.prepare.chunks import Chunk, Judge, Lines

#: The parent reads and writes for all of them, and cannot feed more.
_MAX_CORES = 4
_judge: Judge


def usable_cores() -> int:
    # Forking is only safe on Linux, and Celery's workers are daemons, which may have no children.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    cores = min(len(os.sched_getaffinity(0)), _MAX_CORES)
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())  # A container's CPU limit.
        cores = min(cores, max(1, quota // period))
    return cores


@contextmanager
def judging(judge: Judge, cores: int) -> Iterator[Callable[[Iterable[Lines]], Iterator[Chunk]]]:
    """Gives a function like `map`. Enter this before starting threads, since it forks."""

    def judged(work: Iterable[Lines]) -> Iterator[Chunk]:
        waiting = deque[Future[Chunk]]()
        for number, lines in enumerate(work):
            waiting.append(pool.submit(_judge_in_child, number, lines))
            if len(waiting) > cores + 1:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)

    with ExitStack() as undo:
        # Rows are many small objects with no cycles, so the collector would only slow the work.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        if cores == 1:
            yield lambda work: starmap(judge, enumerate(work))
            return
        # A forked child shares its parent's seed for `hash`, so all of them give a text the same key.
        forks = multiprocessing.get_context("fork")
        pool = undo.enter_context(ProcessPoolExecutor(cores, forks, _start_child, (judge,)))
        pool.submit(int).result()  # The first call forks them all.
        yield judged


def _start_child(judge: Judge) -> None:
    global _judge
    _judge = judge
    gc.freeze()  # A collection would copy every page that the child shares with its parent.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Airflow's handler is for the task's own process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _judge_in_child(number: int, lines: Lines) -> Chunk:
    return _judge(number, lines)
