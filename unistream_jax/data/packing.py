"""Plans which sequences share a row, from their lengths alone."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np


def plan_rows(lengths: Sequence[int], capacity: int, rng: np.random.Generator) -> list[list[int]]:
    """Each index once. A row takes sequences in random order, then the longest that still fit."""
    order = rng.permutation(len(lengths)).tolist()
    waiting: dict[int, dict[int, None]] = defaultdict(dict)  # Ordered sets, by length.
    for index in order:
        waiting[lengths[index]][index] = None
    sizes = sorted(waiting)
    rows: list[list[int]] = []
    room = 0

    def place(index: int) -> None:
        nonlocal room
        length = lengths[index]
        rows[-1].append(index)
        room -= length
        del waiting[length][index]
        if not waiting[length]:
            sizes.remove(length)

    for index in order:
        if index not in waiting[lengths[index]]:
            continue
        if lengths[index] > room:
            rows.append([])
            room = capacity
        place(index)
        # Close the row with a best fit while one can still fill it.
        while sizes and sizes[0] <= room <= sizes[-1]:
            place(next(reversed(waiting[sizes[bisect.bisect_right(sizes, room) - 1]])))
    return rows
