"""The timings and the faults, which are the same for every contestant."""

import random
from dataclasses import dataclass
from itertools import product

EVERY = 3
"""Seconds in a billing period. Periods are numbered from the Unix epoch."""
TTL = 5
"""As long as DBOS waits for a silent scheduler, which is not a setting."""
ROUND = 8
"""Periods from one fault to the next: enough for all to recover from the longest."""
SETTLE = 20
"""Seconds after the last round in which work may still be finished."""

KINDS = ("kill", "freeze", "partition")
PLACES = ("debit", "prepare", "invoice")
LENGTHS = (2, 12)
"""Seconds until the node is restarted, woken or reconnected: within the TTL, and well past it."""


@dataclass(frozen=True)
class Fault:
    period: int
    kind: str
    place: str
    seconds: int


def faults(seed, first_period):
    """Every kind, at every place, for every length, in an order that the seed decides."""
    cases = list(product(KINDS, PLACES, LENGTHS))
    random.Random(seed).shuffle(cases)
    return [Fault(first_period + ROUND * index, *case) for index, case in enumerate(cases)]
