"""Running a trainer beside its partitions: on the current client's workers, or else in this process.

Dask computes and places the partitions. Each worker that got any then holds them in an actor. One of those workers
runs the trainer, whose requests go down a tree of actors, and whose results are merged on the way up.
"""

import asyncio
import functools
import operator
import time
import uuid
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import dask
import distributed
import psutil
from dask.delayed import Delayed
from distributed.protocol import to_serialize

from fastml._base.warning import warn
from fastml._core.shards import Host, Merge, Partition, Resources, Shards, merged
from fastml._core.threads import most_threads, thread_count

_FAN_OUT = 4
_POLL_SECONDS = 0.25
_LOST = "A Dask worker was lost during the fit, which has been given up. The estimator is as it was; fit it again."

type Trainer = Callable[[Shards], Any]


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
        self._last_seen: float | None = None

    def run(self, trainer: Trainer, partitions: list[Delayed]) -> Any:
        try:
            crews = self._form_crews(partitions)
            place = {"workers": [next(iter(crews))], "pure": False}
            # Passed as plain data, so that the scheduler never tries to bring back a lost one.
            lead = functools.partial(_lead, trainer, [_Handle(address, crew.key) for address, crew in crews.items()])
            return self._wait([self._client.submit(lead, **place)])[0].result()
        except distributed.KilledWorker as error:
            raise RuntimeError(_LOST) from error
        finally:
            self._client.cancel(self._futures)

    def _form_crews(self, partitions: list[Delayed]) -> dict[str, Any]:
        futures, by_worker = self._wait(self._client.compute(partitions)), {}  # type: ignore[var-annotated]
        places = self._client.who_has(futures)
        for future in futures:
            if not places[future.key]:
                raise RuntimeError(_LOST)
            by_worker.setdefault(min(places[future.key]), []).append(future)
        self._needed = set(by_worker)
        crews = {
            address: self._client.submit(_Crew, rank, *by_worker[address], workers=[address], actor=True, pure=False)
            for rank, address in enumerate(sorted(by_worker))
        }
        self._wait(list(crews.values()))
        for future in futures:  # The crews have the partitions now, so Dask needn't keep or spill them.
            future.release()
        return crews

    def _wait(self, futures: list[Any]) -> list[Any]:
        self._futures += futures
        for future in futures:
            while True:
                try:
                    if error := future.exception(_POLL_SECONDS):
                        raise error
                    break
                except TimeoutError:
                    self._check_workers()
        return futures

    def _check_workers(self) -> None:
        """A cluster may be starting its first workers, or replacing its last."""
        workers = self._client.nthreads()
        self._last_seen = time.monotonic() if workers else self._last_seen
        patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        if not self._needed <= workers.keys() or time.monotonic() - (self._last_seen or time.monotonic()) > patience:
            raise RuntimeError(_LOST)


class _Crew:
    """The actor that holds a worker's partitions."""

    def __init__(self, rank: int, *partitions: Partition | None) -> None:
        self.host, self._n_requests = Host(rank, _own_resources(), partitions), 0
        weakref.finalize(self, self.host.close)  # Dask drops it once the client has let go, which stops a trainer here.

    def serve(self, request: _Request) -> Any:
        # An actor that Dask has brought back, or a request that it has repeated, would give wrong sums.
        self._n_requests += 1
        if request.number != self._n_requests:
            raise RuntimeError(_LOST)
        with most_threads.set(self.host.resources.n_threads):
            return request.carry_out(self.host)


class _Handle(NamedTuple):
    address: str
    key: str


class _Request(NamedTuple):
    number: int
    work: Callable[[Host], Any]
    merge: Merge
    crews: list[_Handle]

    def carry_out(self, host: Host) -> Any:
        host.check_open()
        below = self.crews[host.rank * _FAN_OUT + 1 :][:_FAN_OUT]
        replies = [_send(each, self) for each in below]
        return merged([self.work(host), *(_await(reply, host) for reply in replies)], self.merge)


def _send(crew: _Handle, request: _Request) -> Future[Any]:
    """Dask's `Actor` would open a client on each worker, and add as much again to a round trip."""
    worker = distributed.get_worker()
    call = worker.rpc(crew.address).actor_execute(actor=crew.key, function="serve", args=[to_serialize(request)])
    return asyncio.run_coroutine_threadsafe(call, worker.loop.asyncio_loop)


def _await(reply: Future[Any], host: Host) -> Any:
    while not wait([reply], _POLL_SECONDS).done:
        host.check_open()
    if error := reply.exception():
        raise RuntimeError(_LOST) from error
    if reply.result()["status"] != "OK":
        raise reply.result()["exception"]
    return reply.result()["result"]


class _ClusterShards(Shards):
    def __init__(self, host: Host, crews: list[_Handle]) -> None:
        super().__init__(host, len(crews))
        self._crews, self._n_requests = crews, 0

    def on_hosts(self, function: Callable[..., Any], *arguments: Any, merge: Merge = operator.add) -> Any:
        self._n_requests += 1
        work = functools.partial(_call, function, arguments)
        return _Request(self._n_requests, work, merge, self._crews).carry_out(self.host)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], host: Host) -> Any:
    return function(host, *arguments)


def _lead(trainer: Trainer, crews: list[_Handle]) -> tuple[Any, list[Any]]:
    """Return the trainer's result and its warnings."""
    actors = distributed.get_worker().state.actors
    if crews[0].key not in actors:
        raise RuntimeError(_LOST)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = trainer(_ClusterShards(actors[crews[0].key].host, crews))
    return result, [each.message for each in caught if issubclass(each.category, UserWarning | RuntimeWarning)]
