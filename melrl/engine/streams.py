"""Every random choice of a run, as a pure function of its seed and step. Nothing here needs saving to resume."""

import heapq
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from itertools import count, cycle, islice

import numpy as np


class Stream(IntEnum):
    ORDER = 1
    DRAW = 2
    TRAINING = 3
    VALIDATION = 4
    CURRICULUM = 5


@lru_cache(maxsize=64)
def _order(size: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)


def index_at(size: int, drawn: int, seed: int, *source: int) -> int:
    """The problem that comes after `drawn` others. Each epoch is a new order of all of them."""
    epoch, place = divmod(drawn, size)
    return int(_order(size, seed, Stream.ORDER, epoch, *source)[place])


def spare_indices(size: int, used: list[int], seed: int, step: int, *source: int) -> Iterator[int]:
    """All problems, round and round, in an order of this step's own, with those that it already has at the end."""
    order = np.random.default_rng((seed, Stream.DRAW, step, *source)).permutation(size)
    yield from cycle([*order[~np.isin(order, used)].tolist(), *used])


def turns(weights: Sequence[float], start: int) -> Iterator[tuple[int, int]]:
    """From draw number `start` on: the source whose turn it is, and how many turns it has had.

    A source with the share s has its turns at the times (0.5, 1.5, ...) / s, so that any stretch keeps to the shares.
    """
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    half, time = Fraction(1, 2), max(0, start - len(shares))  # early enough that at most `start` turns are over
    over = [math.ceil(time * share - half) for share in shares]

    def of_source(source: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((turn + half) / shares[source], source, turn) for turn in count(over[source]))

    in_order = heapq.merge(*map(of_source, range(len(shares))))
    return ((source, turn) for _, source, turn in islice(in_order, start - sum(over), None))
