"""Running a trainer beside its partitions: on the current client's workers, or else in this process.

Dask computes and places the partitions. Each worker that got any then holds them in an actor, which lives while the
client wants it. One of those workers runs the trainer, and `links` connects it with the others.
"""

import contextlib
import functools
import time
import uuid
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import distributed
import psutil
from dask.delayed import Delayed

from fastml._base.warning import warn
from fastml._core.shards import Host, Partition, Resources, Shards
from fastml._core.threads import most_threads, thread_count
from fastml._dask.links import LOST, POLL_SECONDS, follow, lead

type Trainer = Callable[[Shards], Any]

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


def _new_partition(index: int, read: Callable[..., tuple[Any, Any, Any]], piece: tuple[Any, ...]) -> Partition | None:
    with most_threads.set(1):
        return Partition(index, _own_resources(), *read(*piece)) if piece[0].shape[0] else None


def train(trainer: Trainer, read: Callable[..., tuple[Any, Any, Any]], pieces: list[Delayed]) -> Any:
    """Return the trainer's result. `read` checks and converts each piece that has rows."""
    reader, name = dask.delayed(read, name=f"reader-{uuid.uuid4().hex}", traverse=False), uuid.uuid4().hex
    partitions = [
        dask.delayed(_new_partition)(index, reader, piece, dask_key_name=(f"partition-{name}", index))
        for index, piece in enumerate(pieces)
    ]
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if not isinstance(client, distributed.Client):
        return _train_here(trainer, Host(0, _own_resources(), dask.compute(*partitions)))
    result, caught = _Fit(client).run(trainer, partitions)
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

    def run(self, trainer: Trainer, partitions: list[Delayed]) -> Any:
        try:
            workers = self._form_crews(partitions)
            found = self._client.run(_address_of_crew, self._name, workers=workers[1:]) if workers[1:] else {}
            task = functools.partial(_lead, trainer, self._name, ["", *(found[each] for each in workers[1:])])
            return self._wait([self._client.submit(task, key=f"fit-{self._name}", workers=workers[:1])])[0].result()
        except (distributed.KilledWorker, distributed.comm.CommClosedError) as error:
            raise RuntimeError(LOST) from error
        finally:
            self._client.cancel(self._futures)

    def _form_crews(self, partitions: list[Delayed]) -> list[str]:
        """Return their workers' addresses, by rank."""
        futures, by_worker = self._wait(self._client.compute(partitions)), {}  # type: ignore[var-annotated]
        places = self._client.who_has(futures)
        for future in futures:
            if not places[future.key]:
                raise RuntimeError(LOST)
            by_worker.setdefault(min(places[future.key]), []).append(future)
        self._needed = set(by_worker)
        new_crew = functools.partial(self._client.submit, _Crew, self._name, actor=True, pure=False)
        self._wait([new_crew(rank, *by_worker[each], workers=[each]) for rank, each in enumerate(sorted(by_worker))])
        for future in futures:  # The crews have the partitions now, so Dask needn't keep or spill them.
            future.release()
        return sorted(by_worker)

    def _wait(self, futures: list[Any]) -> list[Any]:
        self._futures += futures
        for future in futures:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(POLL_SECONDS)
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
