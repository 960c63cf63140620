"""Keeps the GIL through numpy's work on many rows.

numpy gives the GIL up for each operation on more than 500 numbers, and a busy thread then keeps it for 5 ms.
"""

from collections.abc import Iterator

STEP = 500


def steps(count: int) -> Iterator[slice]:
    return (slice(start, start + STEP) for start in range(0, count, STEP))
