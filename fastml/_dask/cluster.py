"""Running a trainer beside its partitions: on the current client's workers, or else in this process.

Dask computes and places the partitions. Each worker that got any then holds them in an actor, which lives while the
client wants it. One of those workers runs the trainer, and `links` connects it with the others.
"""

import contextlib
import functools
import itertools
import time
import uuid
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import dask
import distributed
import psutil
from dask.delayed import Delayed

from fastml._base.warning import warn
from fastml._core.shards import Host, Partition, Resources, Shards
from fastml._core.threads import most_threads, thread_count
from fastml._dask.balancing import plan_moves
from fastml._dask.links import LOST, follow, lead

type Trainer = Callable[[Shards], Any]

_WATCH_SECONDS = 1
_CREWS: weakref.WeakValueDictionary[tuple[str, str], _Crew] = weakref.WeakValueDictionary()  # By fit and worker.


def _own_worker() -> Any:
    try:
        return distributed.get_worker()
    except ValueError:
        return None


def _own_resources() -> Resources:
    worker, memory = _own_worker(), psutil.virtual_memory().total
    if worker is None:
        return Resources(thread_count(None), memory, dask.config.get("temporary-directory", None))
    n_threads = min(worker.state.nthreads, thread_count(None))
    return Resources(n_threads, worker.memory_manager.memory_limit or memory, worker.local_directory)


class _WorkerPartition(Partition):
    """Dask may spill it or move it. It is then held as suits the worker that loads it."""

    # That happens outside any task, where `get_worker` fails, so these are those of this process's last partition.
    known_resources: ClassVar[Resources | None] = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_partition, (self.index, self.X, self.y, self.weights)


def _loaded_partition(index: int, X: Any, y: Any, weights: Any) -> Partition:
    return _WorkerPartition(index, _WorkerPartition.known_resources or _own_resources(), X, y, weights)


def _partition_here(index: int, X: Any, y: Any, weights: Any) -> Partition:
    _WorkerPartition.known_resources = _own_resources()
    return _loaded_partition(index, X, y, weights)


def _new_partition(index: int, read: Callable[..., tuple[Any, Any, Any]], piece: tuple[Any, ...]) -> Partition | None:
    with most_threads.set(1):
        return _partition_here(index, *read(*piece)) if piece[0].shape[0] else None


def train(trainer: Trainer, read: Callable[..., tuple[Any, Any, Any]], pieces: list[Delayed], *, balances: bool) -> Any:
    """Return the trainer's result. `read` checks and converts each piece that has rows.

    Each pass waits for the fullest worker, so where there are many, `balances` moves its surplus to others.
    """
    reader, name = dask.delayed(read, name=f"reader-{uuid.uuid4().hex}", traverse=False), uuid.uuid4().hex
    partitions = [
        dask.delayed(_new_partition)(index, reader, piece, dask_key_name=(f"partition-{name}", index))
        for index, piece in enumerate(pieces)
    ]
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if not isinstance(client, distributed.Client):
        return _train_here(trainer, Host(0, _own_resources(), dask.compute(*partitions)))
    result, caught = _Fit(client).run(trainer, partitions, balances)
    for warning in caught:
        warn(warning)
    return result


def _train_here(trainer: Trainer, host: Host) -> Any:
    """The main thread only waits, so that Ctrl-C never lands in a kernel's callback."""
    with ThreadPoolExecutor(1, thread_name_prefix="fastml") as pool:
        try:
            return pool.submit(trainer, Shards(host)).result()
        finally:
            host.close()


class _Fit:
    """The client's side. It waits, and watches for workers that leave."""

    def __init__(self, client: Any) -> None:
        self._client, self._futures, self._needed = client, [], set()  # type: ignore[var-annotated]
        self._name = uuid.uuid4().hex
        self._last_seen: float | None = None

    def run(self, trainer: Trainer, partitions: list[Delayed], balances: bool) -> Any:
        try:
            by_worker = self._place(partitions)
            workers = self._form_crews(self._balanced(by_worker) if balances else by_worker)
            found = self._client.run(_address_of_crew, self._name, workers=workers[1:]) if workers[1:] else {}
            task = functools.partial(_lead, trainer, self._name, ["", *(found[each] for each in workers[1:])])
            return self._wait([self._client.submit(task, key=f"fit-{self._name}", workers=workers[:1])])[0].result()
        except (distributed.KilledWorker, distributed.comm.CommClosedError) as error:
            raise RuntimeError(LOST) from error
        finally:
            self._client.cancel(self._futures)

    def _place(self, partitions: list[Delayed]) -> dict[str, list[Any]]:
        futures, by_worker = self._wait(self._client.compute(partitions)), {}  # type: ignore[var-annotated]
        places = self._client.who_has(futures)
        for future in futures:
            if not places[future.key]:
                raise RuntimeError(LOST)
            by_worker.setdefault(min(places[future.key]), []).append(future)
        self._needed = set(by_worker)
        return by_worker

    def _balanced(self, by_worker: dict[str, list[Any]]) -> dict[str, list[Any]]:
        futures = [future for each in by_worker.values() for future in each]
        counts = self._client.gather(self._wait(self._client.map(_count_rows, futures)))
        n_threads = dict.fromkeys(by_worker, 1) | self._client.nthreads()
        by_worker = {each: by_worker.get(each, []) for each in n_threads}
        moves = plan_moves(by_worker, dict(zip(futures, counts, strict=True)), n_threads)
        self._needed |= {target for _, _, target in moves}
        # A few at a time: Dask takes partitions to be tiny, and would send all at once.
        for some in itertools.batched(moves, len(by_worker), strict=False):
            copies = [self._client.submit(_take_over, each, workers=[to], pure=False) for each, _, to in some]
            for (future, source, target), copy in zip(some, self._wait(copies), strict=True):
                by_worker[source].remove(future)
                by_worker[target].append(copy)
                future.release()
        return {worker: futures for worker, futures in by_worker.items() if futures}

    def _form_crews(self, by_worker: dict[str, list[Any]]) -> list[str]:
        """Return their workers' addresses, by rank."""
        self._needed = set(by_worker)
        new_crew = functools.partial(self._client.submit, _Crew, self._name, actor=True, pure=False)
        self._wait([new_crew(rank, *by_worker[each], workers=[each]) for rank, each in enumerate(sorted(by_worker))])
        for future in itertools.chain(*by_worker.values()):
            future.release()  # The crews have the partitions now, so Dask needn't keep or spill them.
        return sorted(by_worker)

    def _wait(self, futures: list[Any]) -> list[Any]:
        self._futures += futures
        for future in futures:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(_WATCH_SECONDS)
                if not future.done():
                    self._check_workers()
            if error := future.exception():
                raise error
        return futures

    def _check_workers(self) -> None:
        """A cluster may be starting its first workers, or replacing its last."""
        workers = self._client.nthreads()
        self._last_seen = time.monotonic() if workers else self._last_seen
        patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        if not self._needed <= workers.keys() or time.monotonic() - (self._last_seen or time.monotonic()) > patience:
            raise RuntimeError(LOST)


def _count_rows(partition: Partition | None) -> int:
    return partition.n_rows if partition else 0


def _take_over(partition: Partition) -> Partition:
    return _partition_here(partition.index, partition.X, partition.y, partition.weights)


class _Crew:
    """The actor that holds a worker's partitions."""

    def __init__(self, name: str, rank: int, *partitions: Partition | None) -> None:
        self.host, worker = Host(rank, _own_resources(), partitions), distributed.get_worker()
        weakref.finalize(self, self.host.close)  # That also stops any work on it.
        self.address = follow(self.host, worker) if rank else ""
        _CREWS[name, worker.address] = self


def _crew_of(name: str, worker: Any) -> _Crew:
    if (crew := _CREWS.get((name, worker.address))) is None:
        raise RuntimeError(LOST)  # This worker has taken the place of one that died.
    return crew


def _address_of_crew(name: str, dask_worker: Any) -> str:
    return _crew_of(name, dask_worker).address


def _lead(trainer: Trainer, name: str, addresses: list[str]) -> tuple[Any, list[Any]]:
    """Return the trainer's result and its warnings."""
    worker = distributed.get_worker()
    with (
        lead(_crew_of(name, worker).host, worker, addresses) as shards,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        result = trainer(shards)
    return result, [each.message for each in caught if issubclass(each.category, UserWarning | RuntimeWarning)]
