"""Cuts a stream of arrays anew along time, holding no more of it than one piece."""

from collections.abc import Iterable, Iterator

import numpy as np


def in_pieces(blocks: Iterable[np.ndarray], size: int, overlap: int = 0) -> Iterator[np.ndarray]:
    """Yields pieces of `size`, each starting with the last `overlap` steps of the one before.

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


def excerpts(
    blocks: Iterable[np.ndarray], spans: Iterable[tuple[int, int]]
) -> Iterator[np.ndarray]:
    """Yields the (start, stop) spans, which are sorted, in one pass. The end cuts them short."""
    stream, held, first = iter(blocks), np.zeros(0, np.float32), 0
    for start, stop in spans:
        while True:
            passed = min(start - first, len(held))
            held, first = held[passed:], first + passed
            if first + len(held) >= stop or (block := next(stream, None)) is None:
                break
            held = np.concatenate([held, block])
        yield held[: stop - start]
