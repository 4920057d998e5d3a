"""Counter-based random numbers (SplitMix64).

Draw `index` of stream `seed` is a pure function of the two, and any draw can seed a new stream. So
each task, down to each tree node, owns its numbers whichever thread runs it, and in whatever order.
"""

from fastml._core.bits import shift_right, wrapping_add, wrapping_multiply
from fastml._core.jit import helper

GOLDEN_SHARE = (5**0.5 - 1) / 2  # The fractional parts of its multiples spread more evenly than random ones.
# The generator's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MIXER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MIXER = 0x94D049BB133111EB - 2**64


@helper
def random_bits(seed: int, index: int) -> int:
    """Return 64 random bits."""
    bits = wrapping_add(seed, wrapping_multiply(index + 1, _INCREMENT))
    bits = wrapping_multiply(bits ^ shift_right(bits, 30), _FIRST_MIXER)
    bits = wrapping_multiply(bits ^ shift_right(bits, 27), _SECOND_MIXER)
    return bits ^ shift_right(bits, 31)


@helper
def random_fraction(seed: int, index: int) -> float:
    """Return a uniform number in [0, 1)."""
    return shift_right(random_bits(seed, index), 11) * 2.0**-53


@helper
def advance(state: int) -> int:
    """Step a linear congruential generator, for the few draws per feature that a hot loop makes."""
    return wrapping_add(wrapping_multiply(state, 6364136223846793005), 1442695040888963407)


@helper
def below(limit: int, state: int) -> int:
    """Return a uniform integer in [0, limit) from a state's top bits, which are its best."""
    return shift_right(state, 32) * limit >> 32
