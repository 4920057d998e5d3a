"""The progress bar. Only a verbose fit imports this."""

import sys
import threading
import time
import warnings
from typing import Any

from tqdm import tqdm

from fastml._core.reports import Loss

_SECONDS_PER_FRAME = 0.1
_NEARLY_DONE = 0.99  # Only the end of the fit fills the bar.


class _Line(tqdm):
    """By default tqdm leaves a thread running, and its lock fixes `multiprocessing`'s start method."""

    monitor_interval = 0


_Line.set_lock(threading.RLock())


class Bar:
    """Shows the share done, the steps, the time taken and left, and a loss, on standard error."""

    def __init__(self, title: str, n_steps: int, loss_name: str) -> None:
        self._n_steps, self._loss_name = n_steps, loss_name
        self._n_done, self._first = 0, (0.0, 0.0)  # The time and the share of the first progress.
        self._line = _Line(desc=title, total=1, leave=None, dynamic_ncols=True, bar_format=self._layout("?"))
        self._began = self._drawn = time.monotonic()
        # The hook is the process's, and only one thread's bars are sure to close in the order that restores it.
        self._show_warning, self._is_hooked = (
            warnings.showwarning,
            threading.current_thread() is threading.main_thread(),
        )
        if self._is_hooked:
            warnings.showwarning = self._warn_above

    def show(self, n_done: int, share: float, loss: Loss) -> None:
        now, line = time.monotonic(), self._line
        # A log keeps every frame, so there they grow ever rarer.
        is_due = now - self._drawn >= (_SECONDS_PER_FRAME if sys.stderr.isatty() else max((now - self._began) / 3, 1))
        self._n_done, line.n = n_done, max(line.n, min(share, _NEARLY_DONE))
        if not self._first[1]:
            self._first = now, line.n
        if callable(loss):
            loss = loss() if is_due else None
        if loss is not None:
            line.set_postfix_str(f"{self._loss_name}={loss:.4g}", refresh=False)
        if is_due:
            self._drawn, line.bar_format = now, self._layout(self._time_left(now))
            line.refresh()

    def close(self, *, is_complete: bool) -> None:
        if self._is_hooked:
            warnings.showwarning = self._show_warning
        self._line.n = 1 if is_complete else self._line.n
        self._line.bar_format = self._layout("00:00" if is_complete else "?")
        self._line.close()

    def _time_left(self, now: float) -> str:
        """Go by the pace since the first progress. Compiling and preparing X come before that."""
        (then, first), share = self._first, self._line.n
        return _Line.format_interval((1 - share) * (now - then) / (share - first)) if share > first else "?"

    def _layout(self, time_left: str) -> str:
        count = f" {self._n_done}/{self._n_steps}" if self._n_steps > 1 else ""
        return "{l_bar}{bar}|" + count + " [{elapsed}<" + time_left + "{postfix}]"

    def _warn_above(self, *details: Any, **more: Any) -> None:
        with _Line.external_write_mode(sys.stderr):
            self._show_warning(*details, **more)
