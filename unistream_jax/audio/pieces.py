"""Cuts a stream of arrays anew along time, holding no more of it than one piece."""

from collections.abc import Iterable, Iterator

import numpy as np


def in_pieces(blocks: Iterable[np.ndarray], size: int, overlap: int = 0) -> Iterator[np.ndarray]:
    """Pieces of `size`, each starting with the last `overlap` steps of the one before.

    The last piece, and only that, is shorter than `size`.
    """
    held = None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        while len(held) >= size:
            yield held[:size]
            held = held[size - overlap :]
    if held is not None:
        yield held
