"""Centres or trial seeds, coded to meet the table's panels in the tile.

Their keys get the probe's half of the square too. A whole key is then D² / 2, less at most 1 (see `codes`),
and fits int32 since no code is longer than 32,767.
"""

from typing import Any

import numpy as np

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Int32s, Int64s, Routine, Struct, invoke
from fastml._core.simd import mask_bits, padded, store
from fastml._core.words import word_of_single
from fastml._engines.distances.codes import FLOATS, MAX_KEY, ROW_ENCODERS, SHORTS, WIDTH, Note, lane_error_of
from fastml._engines.distances.metrics import EUCLIDEAN, ROUNDING, UNDERFLOW
from fastml._engines.distances.points import Points
from fastml._engines.distances.tile import HEIGHT, load_lanes, new_tile
from fastml._engines.kmeans.table import Rows

HEIGHTS = (HEIGHT, 4)  # The compiler drops the tile's rows that go unused.


class Probes(Struct):
    size: int
    codes: Int32s
    halves: Int32s
    error: float  # The largest that counts: in float32, each row's own error covers both sides.
    encode: Routine
    note: Note


def new_probes(rows: Rows, size: int) -> Probes:
    codes, encode = padded((size + HEIGHT) * rows.form.pitch, np.int32), ROW_ENCODERS[rows.form.precision, EUCLIDEAN]
    return Probes(size=size, codes=codes, halves=padded(size, np.int32), encode=encode, note=Note())


def variant_for(rows: Rows, n_probes: int) -> tuple[int, int]:
    """Return the precision, and the height that wastes least."""
    return rows.form.precision, min(HEIGHTS, key=lambda height: -n_probes % height) if n_probes < 30 else HEIGHT


@helper
def code_probe(rows: Rows, probes: Probes, number: int, points: Points, row: int) -> None:
    invoke(probes.encode, rows.form, rows.frame, points, row, probes.codes[number * rows.form.pitch :], probes.note)
    probes.halves[number] = int(probes.note.square) >> 1
    probes.error = max(probes.error, lane_error_of(rows.form, probes.note))


def new_meeting(precision: int) -> Any:
    """Return a helper that gives the keys of six probes from `first` on, without their halves."""
    tile = new_tile(precision, EUCLIDEAN, fetches=True)

    @helper
    def meet(rows: Rows, probes: Probes, first: int, panel: Int32s, pitch: int) -> Any:
        step, size, codes = rows.form.pitch, WIDTH * (rows.form.n_words + 1), probes.codes[first * rows.form.pitch :]
        six = codes, codes[step:], codes[2 * step :], codes[3 * step :], codes[4 * step :], codes[5 * step :]
        # The last two meetings with a panel of the table fetch the next one.
        coming = size + (size >> 1) * (first + HEIGHT >= probes.size)
        is_fetched = pitch == WIDTH and first + 2 * HEIGHT >= probes.size
        return tile(six, panel, pitch, rows.form.n_words, coming * is_fetched)

    return meet


@helper
def key_within(rows: Rows, distance: float, error: float) -> int:
    """Return the largest key of a probe that could measure this distance or less, by claim (1)."""
    most = ((distance * ROUNDING + UNDERFLOW) * ROUNDING * rows.frame.scale + error) * rows.form.leeway
    return word_of_single(most * most) + 1 if rows.form.precision == FLOATS else int(min(most * most / 2, MAX_KEY))


def _screener(precision: int, height: int) -> Kernel:
    meet = new_meeting(precision)

    def screen(
        rows: Rows, probes: Probes, panel: Int32s, pitch: int, last_keys: Int32s, masks: Int64s, keys: Int32s
    ) -> None:
        """Give each probe's lanes that are within their last keys, and if there is room, all its keys."""
        for first in range(0, probes.size, height):
            found = meet(rows, probes, first, panel, pitch)
            for i in range(height):
                whole = found[i] + probes.halves[first + i]
                masks[first + i] = mask_bits(whole <= load_lanes(last_keys, 0))
                if len(keys):
                    store(keys, (first + i) * WIDTH, whole)

    return Kernel(screen, variant=f"{precision}_{height}")


SCREENS = {(precision, height): _screener(precision, height) for precision in (SHORTS, FLOATS) for height in HEIGHTS}
