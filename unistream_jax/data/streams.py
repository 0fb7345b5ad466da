"""Grain streams of batches. Batch `n` depends on `n` alone, so a run resumes from its step."""

from collections.abc import Mapping, Sequence

import grain
import numpy as np

from unistream_jax.data.row_source import RowSource
from unistream_jax.data.rows import Rows, RowShape, pack_row, stack_rows

Batch = dict[str, Rows]


def common_shape(sources: Sequence[RowSource]) -> RowShape:
    return RowShape(*map(int, np.max([source.shape for source in sources], axis=0)))


def _rows(source: RowSource, shape: RowShape) -> grain.MapDataset[Rows]:
    return grain.MapDataset.range(len(source)).map(lambda row: source.row(row, shape))


def training_stream(
    sources: Sequence[RowSource], repeats: Sequence[float], rows: int, seed: int
) -> grain.MapDataset[Rows]:
    """Endless batches in which each source's share of the audio is its duration times repeats."""
    shape = common_shape(sources)
    shuffled = [_rows(s, shape).shuffle(seed + i).repeat() for i, s in enumerate(sources)]
    shares = [r * s.seconds / s.seconds_per_row for s, r in zip(sources, repeats, strict=True)]
    return grain.MapDataset.mix(shuffled, shares).batch(rows, batch_fn=stack_rows)


def validation_batches(sources: Sequence[RowSource], rows: int, count: int) -> list[Rows]:
    """`count` batches that hold no row twice; empty rows fill them where the data runs out."""
    shape = common_shape(sources)
    every_row = grain.MapDataset.concatenate([_rows(source, shape) for source in sources])
    chosen = list(every_row.shuffle(0)[: rows * count].to_iter_dataset(grain.ReadOptions(0, 0)))
    chosen += [pack_row([], shape)] * (rows * count - len(chosen))
    return [stack_rows(chosen[start : start + rows]) for start in range(0, len(chosen), rows)]


def join_tasks(streams: Mapping[str, grain.MapDataset[Rows]]) -> grain.MapDataset[Batch]:
    """Each batch holds every task's own rows, so that heads and teachers see only theirs."""
    return grain.MapDataset.range(2**31).map(lambda n: {t: s[n] for t, s in streams.items()})
