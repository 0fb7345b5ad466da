"""Runs a frozen network over the training splits of a data set, once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from unistream_jax.batching import in_groups
from unistream_jax.corpus.parts import DataJob, Part
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import PartWriter
from unistream_jax.data.shards import DataSet, Split

View = tuple[Label, np.ndarray]  # Mel frames or samples, whichever the network reads.
PART_VIEWS = 8192
_GROUP_FRAMES = 20_000  # Clips are sorted by length in groups of this size, to save padding.


@dataclass
class Encoding(DataJob):
    """A job that stores a network's outputs for each view (augmented copy) of each utterance."""

    data: DataSet
    copies: int  # The most views that an utterance has.
    views: Callable[[Split, int], Iterable[View]]
    columns: Callable[[list[View]], list[dict[str, bytes]]]
    inputs: str = ""  # A fingerprint of the network. Parts that another one made are redone.

    def parts(self) -> Iterator[tuple[Part, int]]:
        size = max(1, PART_VIEWS // self.copies)
        for name, split in self.data.training_splits.items():
            for start in range(0, len(split), size):
                stop = min(start + size, len(split))
                yield [name, start, stop, self.data.fingerprint, self.inputs], stop - start

    def tasks(self, part: Part) -> Iterable[tuple[Split, int]]:
        return ((self.data[part[0]], index) for index in range(*part[1:3]))

    def work(self, task: tuple[Split, int]) -> list[list[View]]:
        return [list(self.views(*task))]

    def write(self, part: Part, results: Iterator[list[View]], writer: PartWriter) -> None:
        views = (view for own in results for view in own)
        for group in in_groups(views, lambda view: view[0].frames, _GROUP_FRAMES):
            for (label, _), columns in zip(group, self.columns(group), strict=True):
                writer.add(part[0], label, None, **columns)
