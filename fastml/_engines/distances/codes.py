"""Rows at low precision, and what that still proves about their distances.

A *frame* sends a row x to v = clip((x - centre) * scale, ±limit), which is rounded to its *code* c: whole
numbers in bytes or int16, or float32. The tile (`tile.py`) gives a *key* for two codes, and from that
their distance D. Let d be the true distance between rows q and x, in the same norm.

**Claim.** With the rows' `error`s e and the frame's `leeway` L,

    (1)  D <= (scale * d + e(q) + e(x)) * L,    and if neither row was clipped,
    (2)  scale * d <= (D + e(q) + e(x)) * L.

For float32 codes both hold with either error alone.

**Proof.** Clipping moves no two values of a column apart, so |v(q) - v(x)| <= scale * d, with equality if
it did nothing. It remains to compare |v(q) - v(x)| with D. The float64 steps that make v are off by at
most 2⁻⁵¹ of each value, before or after clipping.

*Whole numbers.* e is the computed |v - c|, plus `_SLACK` per column, which covers those steps since
|v| < 2¹⁵. By the triangle inequality, |c(q) - c(x)| and |v(q) - v(x)| differ by at most e(q) + e(x). The
key is floor(|c(x)|² / 2) - c(q)·c(x), exact in int32 as long as no code is longer than `MAX_LENGTH`;
partial sums may wrap around. So |c(q) - c(x)|² is |c(q)|² + 2 key, or one more. `square_of` returns the
former and leaves the one to callers of (2).

*Float32.* Rounding moves v by at most u |v|, with u = 2⁻²³, in any norm, and |v(x)| <= |v(q)| + |v(q) - v(x)|.
So the two codes together move by at most 2u |v(q)| + u |v(q) - v(x)|. The first term is within e(q), and
the second within L. The tile then adds up n terms that are not negative, each with at most three
roundings, so its sum is within (n + 3) 2⁻²⁴ of the truth to first order; L allows four times that. Values
up to `FLOAT_LIMIT` cannot overflow, and `_SLACK` covers underflow. ∎

Callers compare true distances, for which `metrics.reach_of` bounds the computed ones.
"""

import math
from typing import Any

import numpy as np

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Float64s, Int32s, Struct
from fastml._core.rows import round_up
from fastml._core.simd import LANES, floats, load, maximum, minimum, store, sum_of
from fastml._core.vector_math import ROUNDER
from fastml._core.words import as_singles, pack_bytes, pack_shorts, pack_singles, word_of_single
from fastml._engines.distances.metrics import EUCLIDEAN, MANHATTAN, ROUNDING
from fastml._engines.distances.points import Points, coordinates

BYTES, SHORTS, FLOATS = 1, 2, 4  # The bytes per value.
MAX_LENGTH = 37000.0  # 1.5 times its square fits int32.
FLOAT_LIMIT = 2.0**45
MAX_KEY = 2**31 - 1
MAX_COLUMNS = {BYTES: 1 << 16, SHORTS: 1 << 20}
_SLACK = 1e-10


class Format(Struct):
    """How all rows of a table are coded."""

    precision: int
    norm: int
    n_words: int
    pitch: int  # Words that `encode` writes.
    limit: float
    leeway: float


class Frame(Struct):
    centre: Float64s  # With zeros up to a whole vector.
    scale: float


class Note(Struct):
    """What `encode` finds out about a row."""

    square: float  # Of its code's length.
    error: float


def new_format(precision: int, norm: int, n_columns: int, limit: float) -> Format:
    return Format(
        precision=precision,
        norm=norm,
        n_words=math.ceil(n_columns * precision / 4),
        pitch=round_up(n_columns) * precision // 4,
        limit=limit,
        leeway=math.exp((n_columns + 8) * 2.0**-22) if precision == FLOATS else ROUNDING,
    )


def _encoder(precision: int, is_lane: bool) -> Kernel:
    """A row meets many *lanes* in the tile. Whole lanes are negated, and the row's bytes are made unsigned."""
    pack: Any = {BYTES: pack_bytes, SHORTS: pack_shorts, FLOATS: pack_singles}[precision]
    sign = -1.0 if is_lane and precision != FLOATS else 1.0
    shift = 128.0 if precision == BYTES and not is_lane else 0.0

    def encode(form: Format, frame: Frame, points: Points, row: int, words: Int32s, note: Note) -> None:
        squares = residues = sums = floats(0.0)
        for column in range(0, points.n_columns, LANES):
            values = (coordinates(points, row, column) - load(frame.centre, column)) * frame.scale
            values = minimum(maximum(values, floats(-form.limit)), floats(form.limit))
            code = values if precision == FLOATS else (values + ROUNDER) - ROUNDER
            store(words, column * precision >> 2, pack(code * sign + shift))
            squares, residues, sums = squares + code * code, residues + (values - code) * (values - code), sums + code
        square, slack = sum_of(squares), _SLACK * points.n_columns
        if precision == FLOATS:
            # The sum of sizes is at most √n times the length, and the largest size is at most the length.
            length = math.sqrt(square * (points.n_columns if form.norm == MANHATTAN else 1))
            note.square, note.error = 0.0, length * 2.0**-22 + slack
        else:
            # A lane's square also takes back what the other side's shift will add.
            note.square = square + 256 * sum_of(sums) if is_lane and precision == BYTES else square
            note.error = math.sqrt(sum_of(residues)) + slack

    return Kernel(encode, variant=f"{precision}_{is_lane}")


ROW_ENCODERS, LANE_ENCODERS = (
    {each: _encoder(each, is_lane) for each in (BYTES, SHORTS, FLOATS)} for is_lane in (False, True)
)


@helper
def place_lane(form: Format, words: Int32s, note: Note, panels: Int32s, lane: int, width: int) -> None:
    """Put a code into *panels* of `width` lanes. Each holds the keys' starting values, and then word after word."""
    panel = panels[(lane & -width) * (form.n_words + 1) + (lane & width - 1) :]
    panel[0] = int(note.square) >> 1
    for word in range(form.n_words):
        panel[(word + 1) * width] = words[word]


@helper
def square_of(form: Format, key: int, note: Note) -> float:
    """Return D² for a Euclidean key."""
    return np.float64(as_singles(key)) if form.precision == FLOATS else note.square + 2 * key


@helper
def last_key_within(form: Format, distance: float, note: Note, lane_error: float) -> int:
    """Return the largest key of a lane at this true distance, times the scale, by claim (1)."""
    most = (distance + note.error + lane_error) * form.leeway
    if form.precision == FLOATS:
        return word_of_single(most * most if form.norm == EUCLIDEAN else most) + 1
    return int(min((most * most - note.square) / 2 + 1, MAX_KEY))


@helper
def lane_error_of(form: Format, note: Note) -> float:
    return 0.0 if form.precision == FLOATS else note.error
