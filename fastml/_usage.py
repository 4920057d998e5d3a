"""Which estimators a script made. Each of its processes adds them to one file, the ledger."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fastml._import_hooks import change_modules
from fastml._replacing import REPLACED, package_of

# These make only parts and copies of estimators that were noted before.
_NOT_NOTED = {"copy", "copyreg", "fastml", "joblib", "multiprocessing", "sklearn"}
_REPLACED_NAMES = set[str]().union(*REPLACED.values())

ledger: str | None = None


def record_in(path: str) -> None:
    """Note the estimators that this process makes or loads from now on."""
    global ledger
    if ledger is None:
        ledger = path
        change_modules({"sklearn.base": _watch_new_estimators})


def summary(path: str) -> str:
    entries = {tuple(line.split()) for line in Path(path).read_text().splitlines()}
    ours = {name for package, name in entries if package == "fastml"} & _REPLACED_NAMES
    theirs = {name for package, name in entries if package == "sklearn"}
    lines = [f"fastml replaced: {_listed(ours)}", f"fastml did not replace: {_listed(theirs)}"]
    if missed := theirs & _REPLACED_NAMES:
        why = "they came from a pickle, a library or an indirect import"
        lines.append(f"  fastml has these, but {why}: {_listed(missed)}")
    return "\n".join(lines)


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names)) or "none"


def _watch_new_estimators(base: ModuleType, _undo: contextlib.ExitStack) -> None:
    @functools.wraps(object.__new__)  # Or `inspect.signature` would show these parameters as a class's.
    def __new__(kind: type[Any], /, *arguments: Any, **parameters: Any) -> Any:
        maker = sys._getframe().f_back
        if maker and package_of(maker) not in _NOT_NOTED:
            _note(kind, base.BaseEstimator)
        inherited = super(base.BaseEstimator, kind).__new__
        if inherited is not object.__new__:
            return inherited(kind, *arguments, **parameters)
        if kind.__init__ is object.__init__ and (arguments or parameters):  # `object` leaves this check to us.
            raise TypeError(f"{kind.__name__}() takes no arguments")
        return inherited(kind)

    base.BaseEstimator.__new__ = staticmethod(__new__)


def _note(kind: type, root: type) -> None:
    """A subclass counts as the public estimator that it extends, if there is one."""
    for each in kind.__mro__:
        package = each.__module__.partition(".")[0]
        if package in ("fastml", "sklearn") and issubclass(each, root):
            if not each.__name__.startswith(("_", "Base")):
                _append_once(f"{package} {each.__name__}\n")
            return


@functools.cache
def _append_once(line: str) -> None:
    # A worker can outlive the script, and then has nobody to tell.
    with contextlib.suppress(FileNotFoundError), open(os.open(str(ledger), os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write(line)
