"""The shared sample and frame rates, and cutting streams along time."""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 3_200
FRAME_RATE = SAMPLE_RATE / FRAME_SAMPLES

Samples = Float[np.ndarray, " samples"]


def frame_count(samples: int) -> int:
    """Returns the number of frames that cover `samples`. The last one may be partial."""
    return -(-samples // FRAME_SAMPLES)


def frames_until(seconds: float, total: int) -> int:
    """Returns how many of an utterance's `total` frames reach to `seconds`, and at least one."""
    # Through whole samples: in floats, ceil(4.4 * 7.5) gives 34 instead of 33.
    return min(max(frame_count(round(seconds * SAMPLE_RATE)), 1), total)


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
