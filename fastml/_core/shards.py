"""Rows that lie in *partitions* on several *hosts*, and running a function over all of them.

A trainer runs in one place, and asks `Shards` for statistics. The functions and their arguments must be picklable, and
must not change their arguments. `fastml._dask` connects the hosts.
"""

import functools
import mmap
import operator
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil

_ROOM = 0.5  # Of the memory limit. The rest is for the partition at hand, and keeps Dask from pausing a worker.
_ALIGNMENT = 64

type Merge = Callable[[Any, Any], Any]


class Resources(NamedTuple):
    n_threads: int
    memory_limit: int  # For the whole process.
    folder: str | None  # For what doesn't fit.

    def has_room(self) -> bool:
        return psutil.Process().memory_info().rss < _ROOM * self.memory_limit


class Partition:
    """Some rows, at least one. Trainers replace `X`, `y` and `weights` by what they `hold`, and keep their `state`."""

    def __init__(self, index: int, resources: Resources, X: Any, y: Any, weights: Any) -> None:
        self.index, self.resources, self.n_rows, self.state = index, resources, X.shape[0], {}  # type: ignore[var-annotated]
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self.X, self.y, self.weights = self.hold((X, y, weights))

    @property
    def weight(self) -> float:
        return float(self.n_rows if self.weights is None else self.weights.sum())

    @property
    def n_with_weight(self) -> int:
        return self.n_rows if self.weights is None else int(np.count_nonzero(self.weights))

    def hold[Value](self, value: Value) -> Value:
        """Return the value or, if memory is short, a copy whose contiguous arrays lie in a file that has no name."""
        if self.resources.has_room():
            return value
        buffers: list[pickle.PickleBuffer] = []
        shell, spans = pickle.dumps(value, buffer_callback=buffers.append), []
        with tempfile.TemporaryFile(dir=self.resources.folder) as file:
            for buffer in buffers:
                spans.append(slice(file.tell(), file.tell() + file.write(buffer.raw())))
                file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(b"\0")  # An empty file cannot be mapped.
            file.flush()
            memory = _map(file.fileno())
        self._maps.add(memory)
        return pickle.loads(shell, buffers=[memoryview(memory)[span] for span in spans])

    def release(self) -> None:
        """Hand the files' pages back to the system, which keeps them cached for as long as it has room."""
        if sys.platform != "win32":
            for memory in self._maps:
                memory.madvise(mmap.MADV_DONTNEED)


def _map(descriptor: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(descriptor, 0)
    return mmap.mmap(descriptor, 0, trackfd=False)  # There may be more partitions than a process can have open files.


class Host:
    """One process's partitions, and its `state`."""

    def __init__(self, rank: int, resources: Resources, partitions: Iterable[Partition | None]) -> None:
        self.rank, self.resources, self.is_closed = rank, resources, False
        self.state: dict[str, Any] = {}
        self._partitions = [each for each in partitions if each]
        self.use_threads(resources.n_threads)

    def use_threads(self, count: int) -> None:
        self.resources = self.resources._replace(n_threads=count)
        for each in self._partitions:
            each.resources = self.resources

    def __iter__(self) -> Iterator[Partition]:
        for partition in self._partitions:
            self.check_open()
            yield partition
            partition.release()
        self.check_open()

    def check_open(self) -> None:
        if self.is_closed:
            raise InterruptedError("The fit was stopped.")

    def close(self) -> None:
        """Any thread may call this. Work in progress fails at its next partition."""
        self.is_closed, self._partitions, self.state = True, [], {}


class Shards:
    """All partitions, on one host. Results that are None are left out."""

    def __init__(self, host: Host, n_hosts: int = 1) -> None:
        self.host, self.n_hosts = host, n_hosts

    def on_hosts(self, function: Callable[..., Any], *arguments: Any, merge: Merge = operator.add) -> Any:
        """Return the merged results of `function(host, *arguments)`."""
        return function(self.host, *arguments)

    def map(self, function: Callable[..., Any], *arguments: Any, merge: Merge = operator.add) -> Any:
        """Return the merged results of `function(partition, *arguments)`."""
        return self.on_hosts(_map_partitions, function, arguments, merge, merge=merge)

    def collect(self, function: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        """Return those results by the partitions' indices, in order."""
        return dict(sorted((self.map(_numbered, function, arguments, merge=operator.or_) or {}).items()))


def merged(results: Iterable[Any], merge: Merge) -> Any:
    total = None
    for result in results:
        if result is not None:
            total = result if total is None else merge(total, result)
    return total


def add_fields(one: Any, other: Any) -> Any:
    """Merge tuples, named or not."""
    return getattr(type(one), "_make", tuple)(map(operator.add, one, other))


def by_item(merge: Merge) -> Merge:
    """Return what merges lists."""
    return functools.partial(_merge_items, merge)


def _merge_items(merge: Merge, ones: list[Any], others: list[Any]) -> list[Any]:
    return list(map(merge, ones, others))


def _map_partitions(host: Host, function: Callable[..., Any], arguments: tuple[Any, ...], merge: Merge) -> Any:
    return merged((function(partition, *arguments) for partition in host), merge)


def _numbered(partition: Partition, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    result = function(partition, *arguments)
    return None if result is None else {partition.index: result}


def fair_shares(amount: int, sizes: dict[int, int]) -> dict[int, int]:
    """Divide a count among partitions by their sizes."""
    ends = [amount * end // sum(sizes.values()) for end in np.cumsum(list(sizes.values())).tolist()]
    return dict(zip(sizes, np.diff(ends, prepend=0).tolist(), strict=True))
