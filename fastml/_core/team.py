"""Threads that stay together through many steps too short for a parallel region each.

The first thread to arrive leads: it runs ordinary serial code, and calls `share` for each parallel
step. The others spin, each on its own signal. The leader takes back any task that nobody has
claimed, so it never waits for a thread that isn't running.
"""

import sys
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import INT64, Int64s, Routine, Struct, address_of_struct, element_address, invoke
from fastml._core.simd import padded
from fastml._core.threads import run_parallel

_IDLE, _POSTED, _CLAIMED, _DISMISSED = range(4)
_SPACING = 16  # Signals lie on cache lines of their own.
_SPINS_PER_YIELD = 1 << 12


class Team(Struct):
    size: int
    job: int  # The address of the struct that all routines get.
    lead: Routine
    step: Routine
    n_tasks: int
    signals: Int64s  # The first counts arrivals.


def new_team(size: int, job: Struct) -> Team:
    return Team(size=size, job=address_of_struct(job), signals=padded(size * _SPACING, "i8"))


def run_team(team: Team, lead: Kernel, job: Struct) -> None:
    """Call `lead(job)`, with the team at hand."""
    if team.size == 1:
        lead(job)
    else:
        team.lead = lead
        team.signals.fill(_IDLE)
        run_parallel(_join, team, team.size)


def run_step(step: Kernel, job: Struct, n_tasks: int) -> None:
    """Do as `share`, from Python and without a team."""
    if n_tasks == 1:
        step(job, 0, 1)
    else:
        run_parallel(_take_task, Team(job=address_of_struct(job), step=step, n_tasks=n_tasks), n_tasks)


@kernel
def _take_task(team: Team, task: int) -> None:
    invoke(team.step, team.job, task, team.n_tasks)


@helper
def share(team: Team, step: Routine, n_tasks: int) -> None:
    """Call `step(job, task, n_tasks)` for each task. There must be no more tasks than the team's size."""
    if n_tasks > 1:
        team.step, team.n_tasks = step, n_tasks
    for task in range(1, n_tasks):
        _write(team.signals, task * _SPACING, _POSTED)
    invoke(step, team.job, 0, n_tasks)
    for task in range(1, n_tasks):
        _work_if_posted(team, task)
    for task in range(1, n_tasks):
        _wait_while(team, task, _CLAIMED)


@kernel
def _join(team: Team, _part: int) -> None:
    member = _count_in(team.signals, 0)
    if member == 0:
        invoke(team.lead, team.job)
        for other in range(1, team.size):
            _write(team.signals, other * _SPACING, _DISMISSED)
    else:
        while _wait_while(team, member, _IDLE) != _DISMISSED:
            _work_if_posted(team, member)
            _wait_while(team, member, _CLAIMED)


@helper
def _work_if_posted(team: Team, task: int) -> None:
    if _replace(team.signals, task * _SPACING, _POSTED, _CLAIMED):
        invoke(team.step, team.job, task, team.n_tasks)
        _write(team.signals, task * _SPACING, _IDLE)


@helper
def _wait_while(team: Team, task: int, signal: int) -> int:
    n_spins, current = 0, _read(team.signals, task * _SPACING)
    while current == signal:
        n_spins, current = n_spins + 1, _read(team.signals, task * _SPACING)
        if n_spins % _SPINS_PER_YIELD == 0:  # The thread that is awaited may need this core.
            _yield_core()
    return current


def _atomic(result: types.Type, operate: Any) -> Any:
    """Return an intrinsic of a span of int64, an index and constants."""

    @intrinsic
    def access(typing: Any, span: Any, index: Any, *operands: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address = builder.bitcast(element_address(context, builder, span, *values[:2]), INT64.as_pointer())
            outcome = operate(builder, address, *cgutils.unpack_tuple(builder, values[2], len(operands)))
            return context.get_dummy_value() if result is types.none else outcome

        return result(span, types.int64, types.StarArgTuple.from_types([types.int64] * len(operands))), emit

    return access


_read = _atomic(types.int64, lambda builder, address: builder.load_atomic(address, "acquire", 8))
_write = _atomic(types.none, lambda builder, address, value: builder.store_atomic(value, address, "release", 8))
_count_in = _atomic(types.int64, lambda builder, address: builder.atomic_rmw("add", address, INT64(1), "acq_rel"))
_replace = _atomic(
    types.boolean,
    lambda builder, address, old, new: builder.extract_value(builder.cmpxchg(address, old, new, "acquire"), 1),
)


@intrinsic
def _yield_core(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), name), [])

    return types.none(), emit
