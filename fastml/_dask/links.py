"""Connections among a fit's hosts. Requests go down a tree, and results are merged on their way up.

They are Dask's own kind of connection, with the cluster's protocol and security. But each is served by the thread that
does the work: a round trip through actors or the workers' event loops takes four times as long.
"""

import asyncio
import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pickle import PickleBuffer
from typing import Any

import numpy as np
from distributed.comm import connect, listen, parse_address, unparse_host_port
from distributed.protocol import pickle
from distributed.protocol.serialize import ToPickle
from numpy.typing import NDArray

from fastml._core.memory import address_of_array
from fastml._core.shards import Host, Merge, Shards, merged
from fastml._core.threads import most_threads

LOST = "A Dask worker was lost during the fit, which has been given up. The estimator is as it was; fit it again."
POLL_SECONDS = 0.25
_FAN_OUT = 4
_LARGE_BYTES = 1 << 15


def _packed(value: Any) -> Any:
    """Large arrays go beside the pickle, uncopied. Dask's workers get new pages for each copy, which is slow."""
    buffers: list[Any] = []
    parts = [pickle.dumps(value, buffer_callback=buffers.append), *(each.raw() for each in buffers)]
    if sum(map(len, parts)) < _LARGE_BYTES:  # Plain bytes are then the quickest to send.
        return list(map(bytes, parts))
    return ToPickle(list(map(PickleBuffer, parts)))


def _unpacked(message: Any) -> Any:
    shell, *parts = message.data if isinstance(message, ToPickle) else message  # Within a process, it stays wrapped.
    buffers = [np.frombuffer(each, np.uint8) for each in parts]
    return pickle.loads(memoryview(shell), buffers=[each if _is_usable(each) else each.copy() for each in buffers])


def _is_usable(buffer: NDArray[np.uint8]) -> bool:
    return buffer.flags.writeable and address_of_array(buffer) % 8 == 0


class _Branch:
    """A host, and its connections to those just below it."""

    def __init__(self, host: Host) -> None:
        self._host, self._links = host, []  # type: ignore[var-annotated]

    async def open(self, addresses: list[str], options: dict[str, Any]) -> None:
        for address in addresses[self._host.rank * _FAN_OUT + 1 :][:_FAN_OUT]:
            try:
                self._links.append(await connect(address, **options))
            except OSError as error:
                raise RuntimeError(f"{LOST} Workers must be able to reach each other, as at {address}.") from error
            await self._links[-1].write(addresses)

    def close(self) -> None:
        for link in self._links:
            link.abort()

    async def carry_out(self, function: Callable[..., Any], arguments: tuple[Any, ...], merge: Merge) -> Any:
        self._host.check_open()
        request = _packed((function, arguments, merge)) if self._links else None
        for link in self._links:
            await self._unless_lost(link.write(request))
        results = [function(self._host, *arguments)]
        for link in self._links:
            result, error = _unpacked(await self._unless_lost(link.read()))
            if error:
                raise error
            results.append(result)
        return merged(results, merge)

    async def _unless_lost(self, step: Any) -> Any:
        """A frozen worker never answers, so this also watches for the end of the fit."""
        task = asyncio.Task(step, loop=asyncio.get_running_loop(), eager_start=True)
        while not task.done():
            self._host.check_open()
            await asyncio.wait([task], timeout=POLL_SECONDS)
        if error := task.exception():
            raise RuntimeError(LOST) from error
        return task.result()


class _LinkedShards(Shards):
    def __init__(self, host: Host, n_hosts: int, branch: _Branch, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(host, n_hosts)
        self._branch, self._loop = branch, loop

    def on_hosts(self, function: Callable[..., Any], *arguments: Any, merge: Merge = operator.add) -> Any:
        return self._loop.run_until_complete(self._branch.carry_out(function, arguments, merge))


@contextlib.contextmanager
def lead(host: Host, worker: Any, addresses: list[str]) -> Iterator[Shards]:
    """Connect the first host with the others, whose addresses are by rank."""
    with asyncio.Runner() as runner, contextlib.closing(host), contextlib.closing(_Branch(host)) as branch:
        runner.run(branch.open(addresses, worker.security.get_connection_args("worker")))
        yield _LinkedShards(host, len(addresses), branch, runner.get_loop())


def follow(host: Host, worker: Any) -> str:
    """Serve requests on a thread until the host is closed. Return the address."""
    address: Future[str] = Future()
    threading.Thread(target=asyncio.run, args=[_listen(host, worker, address)], name="fastml", daemon=True).start()
    return address.result()


async def _listen(host: Host, worker: Any, address: Future[str]) -> None:
    scheme = parse_address(worker.address)[0]
    place = f"{scheme}://{'' if scheme == 'inproc' else unparse_host_port(worker.ip, 0)}"

    async def serve(link: Any) -> None:
        with contextlib.closing(host), contextlib.closing(_Branch(host)) as branch:
            try:
                await _serve(link, branch, host, worker.security.get_connection_args("worker"))
            finally:
                link.abort()

    try:
        async with listen(place, serve, **worker.security.get_listen_args("worker")) as listener:
            address.set_result(listener.contact_address)
            while not host.is_closed:
                await asyncio.sleep(POLL_SECONDS)
    except Exception as error:
        address.set_exception(error)


async def _serve(link: Any, branch: _Branch, host: Host, options: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # The host above has hung up.
        await branch.open(await link.read(), options)
        while True:
            request = await link.read()
            try:
                with most_threads.set(host.resources.n_threads):
                    reply = _packed((await branch.carry_out(*_unpacked(request)), None))
            except Exception as error:
                reply = _packed((None, error))
            await link.write(reply)
