"""How long work tells of its progress: through one plain callable, or None if nobody listens."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from fastml._core.threads import Cancellation, map_tasks

type Loss = float | Callable[[], float] | None


class Report(Protocol):
    def __call__(
        self,
        *,
        is_step: bool = True,
        is_last: bool = False,
        share: float | None = None,
        loss: Loss = None,
        state: Any = None,
    ) -> bool:
        """Tell that a step is done, and return whether the work has been asked to stop, now or earlier.

        Steps come from the thread that began the fit. News from within one, with `is_step` off, may come from any.
        After a step that `is_last`, no other is expected. `share` is the part done, where the count of steps doesn't
        tell it. `state` is the result so far. It and `loss` may be functions, which are called at once or never.
        """


def collect[Item](items: Iterable[Item], report: Report | None) -> list[Item]:
    """Return the items up to a stop. Each is a step, whose state is the list so far."""
    if report is None:
        return list(items)
    found = []
    for item in items:
        found.append(item)
        if report(state=found):
            break
    return found


def collect_batches[Item](batches: Iterable[list[Item]], report: Report | None) -> list[Item]:
    return collect(itertools.chain.from_iterable(batches), report)


def divided(report: Report | None, costs: Sequence[float]) -> Sequence[Report | None]:
    """Return a report for each part of the work, which takes shares of that part alone."""
    if report is None:
        return [None] * len(costs)
    lock, shares, whole, done = threading.Lock(), [0.0] * len(costs), sum(costs) or 1.0, 0.0

    def for_part(index: int) -> Report:
        def pass_on(*, share: float | None = None, **news: Any) -> bool:
            nonlocal done
            with lock:
                if share is not None and share > shares[index]:
                    done, shares[index] = done + (share - shares[index]) * costs[index] / whole, share
            return report(share=done, **news)

        return pass_on

    return [for_part(index) for index in range(len(costs))]


def map_parts[Task, Result](
    work: Callable[[Task, Report | None], Result],
    tasks: Sequence[Task],
    costs: Sequence[float],
    n_threads: int,
    cancellation: Cancellation | None,
    report: Report | None,
) -> list[Result]:
    """As `map_tasks`, where each task is one step, and what it reports is only news from within that."""
    parts = divided(report, costs)

    def run(index: int) -> Result:
        if (part := parts[index]) is None:
            return work(tasks[index], None)

        def within(*, share: float | None = None, loss: Loss = None, **_: Any) -> bool:
            return part(is_step=False, share=share, loss=loss if len(tasks) == 1 else None)

        result = work(tasks[index], within)
        within(share=1.0)
        return result

    return map_tasks(run, range(len(tasks)), n_threads, cancellation, lambda results: collect(results, report))


class Convergence:
    """Estimates the share of the work that is done, as if each digit of some error took as long as any other."""

    def __init__(self) -> None:
        self._worst = 0.0

    def share(self, error: float, goal: float) -> float:
        if not (0 < error < math.inf and goal > 0):
            return 0.0
        self._worst = max(self._worst, error)
        return 1.0 if error <= goal else math.log(self._worst / error) / math.log(self._worst / goal)
