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
        self._line = _Line(desc=title, total=1, leave=None, dynamic_ncols=True, bar_format=self._layout(0))
        self._began = self._drawn = time.monotonic()
        self._show_warning, warnings.showwarning = warnings.showwarning, self._warn_above

    def show(self, n_done: int, share: float, loss: Loss) -> None:
        now, line = time.monotonic(), self._line
        # A log keeps every frame, so there they grow ever rarer.
        is_due = now - self._drawn >= (_SECONDS_PER_FRAME if sys.stderr.isatty() else max((now - self._began) / 3, 1))
        line.n, line.bar_format = max(line.n, min(share, _NEARLY_DONE)), self._layout(n_done)
        if callable(loss):
            loss = loss() if is_due else None
        if loss is not None:
            line.set_postfix_str(f"{self._loss_name}={loss:.4g}", refresh=False)
        if is_due:
            self._drawn = now
            line.refresh()

    def close(self, *, is_complete: bool) -> None:
        warnings.showwarning = self._show_warning
        self._line.n = 1 if is_complete else self._line.n
        self._line.close()

    def _layout(self, n_done: int) -> str:
        count = f" {n_done}/{self._n_steps}" if self._n_steps > 1 else ""
        return "{l_bar}{bar}|" + count + " [{elapsed}<{remaining}{postfix}]"

    def _warn_above(self, *details: Any, **more: Any) -> None:
        with _Line.external_write_mode(sys.stderr):
            self._show_warning(*details, **more)
