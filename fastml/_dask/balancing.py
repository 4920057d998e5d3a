"""Which partitions to move, so that all workers take about as long over a pass."""

from typing import Any


def plan_moves(by_worker: dict[str, list[Any]], sizes: dict[Any, int], n_threads: dict[str, int]) -> list[Any]:
    """Return partitions with their sources and targets, for as long as a move lightens the most loaded worker."""
    loads = {worker: sum(map(sizes.__getitem__, own)) / n_threads[worker] for worker, own in by_worker.items()}
    unmoved = {worker: [each for each in own if sizes[each]] for worker, own in by_worker.items()}
    moves: list[tuple[Any, str, str]] = []
    while True:
        source, target = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        after = {
            each: (loads[source] - sizes[each] / n_threads[source], loads[target] + sizes[each] / n_threads[target])
            for each in unmoved[source]
        }
        best = min(after, key=lambda each: max(after[each]), default=None)
        if best is None or max(after[best]) >= loads[source]:
            return moves
        loads[source], loads[target] = after[best]
        unmoved[source].remove(best)
        moves.append((best, source, target))
