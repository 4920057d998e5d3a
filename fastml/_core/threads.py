"""The two ways to use several cores.

`run_parallel` is for short, even work: it enters a Numba parallel region, at a cost of microseconds.
`map_tasks` is for long, uneven work: Python threads take tasks in turn, and Ctrl-C cancels them.
"""

import contextvars
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import numba

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Struct, address_of_struct, invoke

_BATCH_SECONDS = 0.1  # Python then gets to see Ctrl-C.
_FORKED_WITHOUT_EXEC = 0x40  # Among the process flags of Linux.
most_threads = contextvars.ContextVar("most_threads", default=sys.maxsize)  # For a task that shares its machine.


def thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and -1 mean all cores, -2 all but one, and so on."""
    if n_jobs == 0:
        raise ValueError("n_jobs == 0 has no meaning; pass None or -1 to use all cores.")
    cores = min(_available_cores(), most_threads.get())
    if n_jobs is None:
        return cores
    return min(n_jobs, cores) if n_jobs > 0 else max(cores + 1 + n_jobs, 1)


@functools.cache
def _available_cores() -> int:
    # joblib knows container quotas, and sets NUMBA_NUM_THREADS to each of its workers' share.
    return min(joblib.cpu_count(), numba.config.NUMBA_NUM_THREADS)


class Cancellation(Struct):
    """A flag that long kernels poll."""

    requested: bool


def map_tasks[Task, Result](
    work: Callable[[Task], Result],
    tasks: Sequence[Task],
    n_threads: int,
    cancellation: Cancellation | None = None,
    gather: Callable[[Iterable[Result]], list[Any]] = list,
) -> list[Any]:
    """Return what `gather` makes of `work(task)` for each task in turn. With no threads, the caller does the work.

    The caller otherwise only gathers, so Ctrl-C reaches it at once. On any exception, or if `gather` returns early,
    waiting tasks are dropped and running ones are asked to stop through `cancellation`.
    """
    if n_threads == 0:
        return gather(work(task) for task in tasks)
    with ThreadPoolExecutor(n_threads, thread_name_prefix="fastml") as pool:
        is_done = False
        try:
            futures = [pool.submit(work, task) for task in tasks]
            results = gather(future.result() for future in futures)
            is_done = all(future.done() for future in futures)
            return results
        finally:
            if cancellation is not None and not is_done:
                cancellation.requested = True
            pool.shutdown(cancel_futures=True)


def batches(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield ranges that grow from `size` for as long as the caller takes little time over each."""
    while start < stop:
        began = time.perf_counter()
        yield start, min(start + size, stop)
        start, size = start + size, size * 2 if time.perf_counter() - began < _BATCH_SECONDS else size


def count_parts(n_threads: int, *limits: int) -> int:
    """Return how many parts to make of some work: at least one."""
    return max(min(n_threads, *limits), 1)


@helper
def part_bounds(size: int, part: int, n_parts: int) -> tuple[int, int]:
    """Return where a part starts and stops."""
    return size * part // n_parts, size * (part + 1) // n_parts


@helper
def part_between(start: int, stop: int, part: int, n_parts: int) -> tuple[int, int]:
    """Do as `part_bounds` for a range that doesn't start at 0."""
    first, last = part_bounds(stop - start, part, n_parts)
    return start + first, start + last


def run_parallel(part: Kernel, job: Struct, n_parts: int) -> None:
    """Call `part(job, index)` for each index below `n_parts`, on a thread each where that is safe."""
    if n_parts > 1 and _gate.acquire(blocking=False):
        try:
            threads_before = numba.get_num_threads()
            if is_fewer := n_parts < threads_before:  # Setting them takes as long as entering the region.
                numba.set_num_threads(n_parts)
            try:
                _parallel_region(part.address, address_of_struct(job), n_parts)
            finally:
                if is_fewer:
                    numba.set_num_threads(threads_before)
        finally:
            _gate.release()
    else:
        for index in range(n_parts):
            part(job, index)


@functools.partial(Kernel, parallel=True)
def _parallel_region(part: int, job: int, n_parts: int) -> None:
    """Run any kernel by its address, so that one costly parallel compilation serves them all."""
    for index in numba.prange(n_parts):
        invoke(part, job, numba.int64(index))


def _close_gate() -> None:
    global _gate
    _gate = threading.Lock()
    _gate.acquire()


def _was_forked() -> bool:
    """Whether the process forked before this import, perhaps from a parent that ran OpenMP."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


# One caller at a time may enter a parallel region: a second would abort the workqueue layer. None
# may after a fork, which OpenMP does not survive, or under bounds checks, whose errors it swallows.
_gate = threading.Lock()
if numba.config.BOUNDSCHECK or _was_forked():
    _close_gate()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_gate)
