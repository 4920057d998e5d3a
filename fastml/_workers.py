"""Running a function in joblib's and multiprocessing's workers before they import any of the user's code."""

import copyreg
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from fastml._import_hooks import Change

type Start = Callable[[], Callable[[], None] | None]  # Returns what reverses it, if it changed anything.


def start_workers_with(start: Start) -> dict[str, Change]:
    """Return the changes to modules that make workers call `start`, which must be picklable."""
    return {"joblib.parallel": partial(_send_with_batches, start), "multiprocessing.spawn": partial(_send_first, start)}


class _CallOnArrival:
    """Is unpickled as the result of a call, which is thus made before the rest of the pickle is read."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _send_with_batches(start: Start, parallel: ModuleType, undo: ExitStack) -> None:
    """joblib keeps its workers between calls, so each batch of tasks sets one up and leaves it as it was."""

    def reduce(batch: Any) -> tuple[Any, ...]:
        build, arguments = batch.__reduce__()
        return partial, (_run_batch, _CallOnArrival(start), _CallOnArrival(build, *arguments))

    copyreg.pickle(parallel.BatchedCalls, reduce)
    undo.callback(copyreg.dispatch_table.pop, parallel.BatchedCalls, None)


def _run_batch(stop: Callable[[], None] | None, batch: Callable[[], Any]) -> Any:
    try:
        return batch()
    finally:
        if stop:
            stop()


def _send_first(start: Start, spawn: ModuleType, undo: ExitStack) -> None:
    """A new process reads its preparation data before it imports the main script."""
    get_plain_data = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = get_plain_data(name)
        if name == "ignore":  # The fork server unpickles nothing, so it must leave the script to its children.
            data.pop("init_main_from_path", None)
        find_fastml = _CallOnArrival(spawn.prepare, {"sys_path": data["sys_path"]})
        return data | {"fastml": [find_fastml, _CallOnArrival(start)]}

    vars(spawn).update(get_preparation_data=get_preparation_data)
    undo.callback(vars(spawn).update, get_preparation_data=get_plain_data)
