"""`python -m fastml run`: a script, run as Python would run it, but with scikit-learn patched."""

import atexit
import builtins
import contextlib
import os
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from fastml import _usage
from fastml._patching import patch_sklearn


def run_script(script: str, source: bytes, arguments: list[str]) -> None:
    """Turn this process into the script's. Its exceptions and its exit status pass through."""
    _report_at_exit()
    patch_sklearn()
    path = os.path.join(os.getcwd(), script)
    sys.argv = [script, *arguments]
    _search_beside(path)
    try:
        exec(compile(source, path, "exec"), _empty_main(path))
    except SystemExit:
        raise
    except BaseException as error:
        _print_only(error.__traceback__ and error.__traceback__.tb_next)
        raise


def _report_at_exit() -> None:
    """The first exit handler runs last: after the traceback, the script's threads and its own handlers."""
    descriptor, ledger = tempfile.mkstemp(prefix="fastml-")
    os.close(descriptor)
    tempfile.tempdir = None  # The script may yet set TMPDIR.
    _usage.record_in(ledger)
    atexit.register(_report, ledger, os.getpid())


def _report(ledger: str, script_process: int) -> None:
    if os.getpid() != script_process:  # A fork inherits the handler.
        return
    summary = _usage.summary(ledger)
    os.remove(ledger)
    with contextlib.suppress(AttributeError, OSError, ValueError):  # The script may have closed or removed it.
        sys.stdout.flush()
    print(summary, file=sys.__stderr__)


def _search_beside(path: str) -> None:
    if sys.flags.safe_path:
        return
    working_folder, sys.path[0] = sys.path[0], os.path.dirname(os.path.realpath(path))
    if Path(working_folder) == Path(__file__).parents[1] and working_folder not in sys.path:
        sys.path.append(working_folder)  # Run from a checkout, where workers must find fastml too.


def _empty_main(path: str) -> dict[str, object]:
    """Reuse the real `__main__`. That of `runpy` is gone before threads and exit handlers can pickle from it."""
    namespace = vars(sys.modules["__main__"])
    namespace.clear()
    namespace.update(vars(ModuleType("__main__")))
    namespace.update(__file__=path, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins)
    return namespace


def _print_only(frames: TracebackType | None) -> None:
    """Keep the runner out of the traceback. Python still prints it, and so exits as it would for Ctrl-C."""
    hook = sys.excepthook

    def print_frames(kind: type[BaseException], error: BaseException, _all_frames: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = print_frames
