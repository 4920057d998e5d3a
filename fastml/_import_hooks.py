"""Changing other packages' modules without being the one to import them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

type Change = Callable[[ModuleType, ExitStack], None]  # Alters a module, and pushes what reverses that.


def change_modules(changes: Mapping[str, Change]) -> ExitStack:
    """Apply each change to the module of its name, now or once that is imported. Closing the result undoes all."""
    undo = ExitStack()
    finder = _Finder(changes, undo)
    sys.meta_path.insert(0, finder)
    undo.callback(sys.meta_path.remove, finder)
    for name, change in changes.items():
        if module := sys.modules.get(name):
            change(module, undo)
    return undo


class _Finder:
    def __init__(self, changes: Mapping[str, Change], undo: ExitStack) -> None:
        self._changes, self._undo = changes, undo

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._changes:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                self._follow(spec.loader, self._changes[name])
                return spec
        return None

    def _follow(self, loader: Any, change: Change) -> None:
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            loader.exec_module = execute
            execute(module)
            change(module, self._undo)

        loader.exec_module = execute_and_change  # Each file has a loader of its own.
