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
Euclidean key is floor(|c(x)|² / 2) - c(q)·c(x), exact in int32 as long as no code is longer than `MAX_LENGTH`;
so are the partial sums of int16, by Cauchy and Schwarz, while those of bytes may wrap around. Hence
|c(q) - c(x)|² is |c(q)|² + 2 key, or one more. `distance_of` takes the former and leaves the one to
callers of (2). As |a - b| = a + b - 2 min(a, b), the same holds of the Manhattan distance itself, with a code's
sum for its square and the sum of minima for the product. The Chebyshev key is D, for codes of up to 14 bits.

*Float32.* Rounding moves v by at most u |v|, with u = 2⁻²³, in any norm, and |v(x)| <= |v(q)| + |v(q) - v(x)|.
So the two codes together move by at most 2u |v(q)| + u |v(q) - v(x)|. The first term is within e(q), and
the second within L. The tile then adds up n terms that are not negative, each with at most three
roundings, so its sum is within (n + 3) 2⁻²⁴ of the truth to first order; L allows four times that. Values
up to `FLOAT_LIMIT` cannot overflow, and `_SLACK` covers underflow. ∎

Callers compare true distances, for which `metrics.reach_of` bounds the computed ones.
"""

import math
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core import cpu
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Records, Routine, Struct, as_records, invoke
from fastml._core.rows import round_up, transposed
from fastml._core.simd import LANES, floats, load, maximum, minimum, padded, store, sum_of
from fastml._core.vector_math import ROUNDER
from fastml._core.words import BYTE_LIMIT, pack_bytes, pack_shorts, pack_singles, single_of_word, word_of_single
from fastml._engines.distances.metrics import CHEBYSHEV, EUCLIDEAN, MANHATTAN, ROUNDING, add_gaps, total_of
from fastml._engines.distances.points import Points, coordinates

BYTES, SHORTS, FLOATS = 1, 2, 4  # The bytes per value.
WIDTH = 64 if cpu.REGISTER_BYTES == 64 else 16  # The tile's sums then fill three quarters of the registers.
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

    square: float  # Of its code's length, or what stands for that in the key.
    error: float


def whole_limit(precision: int, norm: int, n_columns: int) -> int:
    """Return the largest code for which keys are exact."""
    most = BYTE_LIMIT if precision == BYTES else 16383 if norm == CHEBYSHEV else 32767
    return min(math.floor(MAX_LENGTH / math.sqrt(n_columns)), most)


def new_format(precision: int, norm: int, n_columns: int, limit: float) -> Format:
    return Format(
        precision=precision,
        norm=norm,
        n_words=math.ceil(n_columns * precision / 4),
        pitch=round_up(n_columns) * precision // 4,
        limit=limit,
        leeway=math.exp((n_columns + 8) * 2.0**-22) if precision == FLOATS else ROUNDING,
    )


def _encoder(precision: int, norm: int, is_lane: bool) -> Kernel:
    """A row meets many *lanes* in the tile. Signs let the tile add, and a product of bytes needs one side unsigned."""
    pack: Any = {BYTES: pack_bytes, SHORTS: pack_shorts, FLOATS: pack_singles}[precision]
    sign = -1.0 if precision != FLOATS and (is_lane or norm != EUCLIDEAN) else 1.0
    is_shifted = precision == BYTES and norm == EUCLIDEAN
    shift = float(BYTE_LIMIT) if is_shifted and not is_lane else 0.0

    def encode(form: Format, frame: Frame, points: Points, row: int, words: Int32s, note: Note) -> None:
        squares = residues = sums = floats(0.0)
        for column in range(0, points.n_columns, LANES):
            values = (coordinates(points, row, column) - load(frame.centre, column)) * frame.scale
            values = minimum(maximum(values, floats(-form.limit)), floats(form.limit))
            code = values if precision == FLOATS else (values + ROUNDER) - ROUNDER
            store(words, column * precision >> 2, pack(code * sign + shift))
            squares, residues, sums = squares + code * code, add_gaps(residues, values - code, norm), sums + code
        square, slack = sum_of(squares), _SLACK * points.n_columns
        if precision == FLOATS:
            # The sum of sizes is at most √n times the length, and the largest size is at most the length.
            length = math.sqrt(square * (points.n_columns if norm == MANHATTAN else 1))
            note.square, note.error = 0.0, length * 2.0**-22 + slack
        elif norm != EUCLIDEAN:
            note.square, note.error = sum_of(sums) if norm == MANHATTAN else 0.0, total_of(residues, norm) + slack
        else:
            # A lane's square also takes back what the other side's shift will add.
            note.square = square + 2 * BYTE_LIMIT * sum_of(sums) if is_lane and is_shifted else square
            note.error = math.sqrt(sum_of(residues)) + slack

    return Kernel(encode, variant=f"{precision}_{norm}_{is_lane}")


ROW_ENCODERS, LANE_ENCODERS = (
    {
        each: _encoder(*each, is_lane)
        for each in product((BYTES, SHORTS, FLOATS), range(CHEBYSHEV + 1))
        if each != (BYTES, CHEBYSHEV)
    }
    for is_lane in (False, True)
)


class Workshop(Struct):
    """Where a thread codes a vector of lanes."""

    form: Format
    encode: Routine
    words: Int32s
    notes: Records[Note]


def new_workshops(form: Format, count: int) -> NDArray[Any]:
    shared = {"form": form, "encode": LANE_ENCODERS[form.precision, form.norm]}
    return as_records(
        [
            Workshop(words=padded(LANES * form.pitch, "i4"), notes=np.zeros(2 * LANES, Note.dtype()), **shared)
            for _ in range(count)
        ]
    )


@kernel
def code_lanes(workshop: Workshop, frame: Frame, points: Points, rows: Int32s, panels: Int32s, first_lane: int) -> None:
    """Code up to `LANES` rows into *panels*, and leave their notes in the workshop.

    A panel has `WIDTH` lanes. It holds their keys' starting values, and then word after word.
    """
    form, words, pitch = workshop.form, workshop.words, workshop.form.pitch
    panel = panels[(first_lane & -WIDTH) * (form.n_words + 1) + first_lane % WIDTH :]
    for i in range(len(rows)):
        invoke(workshop.encode, form, frame, points, rows[i], words[i * pitch :], workshop.notes[i])
        panel[i] = int(workshop.notes[i].square) >> 1
    for word in range(0, form.n_words, LANES):
        block = transposed(words[word:], pitch)
        for i in range(LANES):
            if word + i < form.n_words:
                store(panel, (word + i + 1) * WIDTH, block[i])


@helper
def distance_of(form: Format, key: int, note: Note) -> float:
    """Return D."""
    total = 1.0 * key if form.norm == CHEBYSHEV else note.square + 2 * key
    if form.precision == FLOATS:
        total = single_of_word(key)
    return math.sqrt(max(total, 0.0)) if form.norm == EUCLIDEAN else total


@helper
def last_key_within(form: Format, distance: float, note: Note, lane_error: float) -> int:
    """Return the largest key of a lane at this true distance, times the scale, by claim (1)."""
    most = (distance + note.error + lane_error) * form.leeway
    total = most * most if form.norm == EUCLIDEAN else most
    if form.precision == FLOATS:
        return word_of_single(total) + 1
    return int(min(total if form.norm == CHEBYSHEV else (total - note.square) / 2 + 1, MAX_KEY))


@helper
def lane_error_of(form: Format, note: Note) -> float:
    return 0.0 if form.precision == FLOATS else note.error
