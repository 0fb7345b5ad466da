"""Which part of a data set is scored, when the user names none."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unistream_jax.corpus.readers.splits import chance
from unistream_jax.data.index import Indices
from unistream_jax.data.shard_writer import SKIPPED
from unistream_jax.data.shards import DataSet, Split, SplitSummary
from unistream_jax.errors import UserError
from unistream_jax.progress import say
from unistream_jax.weights.integrity import CHECKSUMS

ALL = "all"
_SAMPLED_LABELS = 5000


class Whole(Split):
    """All of a data set's splits, one after another."""

    def __init__(self, data: DataSet) -> None:
        self._parts = [data[name] for name in sorted(data.splits)]
        self._starts = np.cumsum([0, *map(len, self._parts)])
        seconds = sum(part.summary.seconds for part in self._parts)
        super().__init__(data.folder, ALL, SplitSummary(int(self._starts[-1]), seconds), True)

    @functools.cached_property
    def index(self) -> np.ndarray:
        return np.concatenate([part.index for part in self._parts])

    def read_many(self, column: str, indices: Sequence[int] | Indices) -> list[bytes]:
        wanted, found = np.asarray(indices, np.int64), dict[int, bytes]()
        for part, start in zip(self._parts, self._starts, strict=False):
            own = wanted[(start <= wanted) & (wanted < start + len(part))]
            found |= dict(zip(own.tolist(), part.read_many(column, own - start), strict=True))
        return [found[index] for index in wanted.tolist()]


def scored_split(data: DataSet, name: str | None = None, model: Path | None = None) -> Split:
    """A test set is scored whole; a training corpus, on its held-out split.

    `prepare` draws a validation split from any corpus that names none, a test set included. So
    such a data set is a test set unless the model in the folder `model` was trained on it.
    """
    if name:
        return Whole(data) if name == ALL and ALL not in data.splits else data[name]
    held_out = [split for split in data.splits if split != "train"] or ["train"]
    if (
        data.splits.keys() == {"train", "validation"}
        and not _trained_on(model, data)
        and _drawn(data)
    ):
        say(
            f"{data.folder}: scoring all of it, as no record says that the model was trained on "
            "it; if it was, pass --split validation"
        )
        return Whole(data)
    if "validation" not in held_out and len(held_out) > 1:
        raise UserError(f"{data.folder}: choose a --split from {', '.join([*data.splits, ALL])}")
    split = data["validation" if "validation" in held_out else held_out[0]]
    if len(data.splits) > 1:
        say(f"{data.folder}: scoring '{split.name}'; --split chooses from {', '.join(data.splits)}")
    elif split.name == "train" and _trained_on(model, data):
        say(f"warning: {data.folder}: holds only training data")
    return split


def left_out(split: Split, needs_text: bool = False) -> dict[str, int]:
    """How many of the corpus's utterances no score of this split covers, by cause."""
    counts = {"without a transcript": int((~split.index["transcribed"]).sum()) * needs_text}
    whole = isinstance(split, Whole) or len(DataSet(split.folder).splits) == 1
    if whole and (skipped := split.folder / SKIPPED).is_file():
        counts[f"in {SKIPPED}"] = len(skipped.read_bytes().splitlines())
    return {cause: count for cause, count in counts.items() if count}


def _trained_on(model: Path | None, data: DataSet) -> bool:
    """A stage's output is training data. Models and their stages name theirs by fingerprint."""
    places = [model / CHECKSUMS.header, model.resolve().parent / "stage.json"] if model else []
    records = [file.read_bytes() for file in places if file.is_file()]
    if model and not records and data.drawn_validation is None:
        return True  # Both are too old to tell, and scoring training data is the worse mistake.
    return (data.folder.resolve().parent / "stage.json").is_file() or any(
        data.fingerprint[:16].encode() in record for record in records
    )


def _drawn(data: DataSet) -> bool:
    """Whether `prepare` chose the validation split.

    Where no header says, it did if the split has the lowest hashes of ids, or of many speakers.
    """
    if data.drawn_validation is not None:
        return data.drawn_validation
    sides = [[*data[name].sample_labels(_SAMPLED_LABELS)] for name in ("validation", "train")]
    for field in ("id", "speaker"):
        held_out, rest = ({chance(getattr(label, field)) for label in side} for side in sides)
        many = field == "id" or len(held_out | rest) * max(min(rest), 0.1) >= 1
        if many and max(held_out) < min(rest):
            return True
    return False
