"""Plans which sequences share a row, and which rows of a batch each host reads."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

NO_TARGET = -1


def plan_rows(lengths: Sequence[int], capacity: int, rng: np.random.Generator) -> list[list[int]]:
    """Packs each index once. A row takes sequences in random order, then the longest that fit."""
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


def scattered(
    values: Float[np.ndarray, "chosen features"], chosen: Bool[np.ndarray, "*rows length"]
) -> Float[np.ndarray, "*rows length features"]:
    """Places the values at the chosen positions of an fp32 array of zeros."""
    whole = np.zeros((*chosen.shape, values.shape[-1]), np.float32)
    whole[chosen] = values.astype(np.float32, copy=False)
    return whole


class Share(NamedTuple):
    """One host's share of a batch. The default is the whole batch.

    Attributes:
        shards: The shards that this host's devices hold.
        total: The number of equal shards into which a batch is cut.
    """

    shards: tuple[int, ...] = (0,)
    total: int = 1

    def of(self, rows: int) -> list[int]:
        """Returns this host's row numbers in a batch of `rows`."""
        size = rows // self.total
        return [row for shard in self.shards for row in range(shard * size, (shard + 1) * size)]
