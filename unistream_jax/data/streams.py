"""Grain streams of batches. Batch `n` depends on `n` alone, so a run resumes from its step."""

from collections.abc import Mapping, Sequence

import grain
import numpy as np

from unistream_jax.data.row_source import RowSource
from unistream_jax.data.rows import Rows, RowShape, pack_row, stack_rows
from unistream_jax.data.share import Share

Batch = dict[str, Rows]
_ENDLESS = grain.MapDataset.range(2**31)


def common_shape(sources: Sequence[RowSource]) -> RowShape:
    return RowShape(*map(int, np.max([source.shape for source in sources], axis=0)))


def _rows(source: RowSource, shape: RowShape) -> grain.MapDataset[Rows]:
    return grain.MapDataset.range(len(source)).map(lambda row: source.row(row, shape))


def training_stream(
    sources: Sequence[RowSource],
    repeats: Sequence[float],
    rows: int,
    seed: int,
    share: Share = Share(),
) -> grain.MapDataset[Rows]:
    """Endless batches in which each source's part of the audio is its duration times repeats."""
    shape, own = common_shape(sources), share.of(rows)
    shuffled = [_rows(s, shape).shuffle(seed + i).repeat() for i, s in enumerate(sources)]
    weights = [r * s.seconds / s.seconds_per_row for s, r in zip(sources, repeats, strict=True)]
    mixed = grain.MapDataset.mix(shuffled, weights)
    return _ENDLESS.map(lambda n: stack_rows([mixed[n * rows + row] for row in own]))


def validation_batches(
    sources: Sequence[RowSource], rows: int, count: int, share: Share = Share()
) -> list[Rows]:
    """`count` batches that hold no row twice; empty rows fill them where the data runs out."""
    shape = common_shape(sources)
    every_row = grain.MapDataset.concatenate([_rows(s, shape) for s in sources]).shuffle(0)

    def row(index: int) -> Rows:
        return every_row[index] if index < len(every_row) else pack_row([], shape)

    return [stack_rows([row(n * rows + i) for i in share.of(rows)]) for n in range(count)]


def join_tasks(streams: Mapping[str, grain.MapDataset[Rows]]) -> grain.MapDataset[Batch]:
    """Each batch holds every task's own rows, so that heads and teachers see only theirs."""
    return _ENDLESS.map(lambda n: {task: stream[n] for task, stream in streams.items()})
