"""Chooses the split and the utterances that an evaluation scores, and their voice prompts."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.corpus.readers.split_names import chance
from unistream_jax.data.index import Indices, SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import SKIPPED
from unistream_jax.data.shards import DataSet, Split, SplitSummary
from unistream_jax.errors import UserError
from unistream_jax.progress import say
from unistream_jax.weights.integrity import CHECKSUMS

ALL = "all"
_SAMPLED_LABELS = 5000


class _AllSplits(Split):
    """All of a data set's splits, one after another."""

    def __init__(self, data: DataSet) -> None:
        self._parts = [data[name] for name in sorted(data.splits)]
        self._starts = np.cumsum([0, *map(len, self._parts)])
        seconds = sum(part.summary.seconds for part in self._parts)
        super().__init__(data.folder, ALL, SplitSummary(int(self._starts[-1]), seconds))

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
    """Returns the named split; or else all of a test set, or a training corpus's held-out split.

    `prepare` draws a validation split from any corpus that names none, a test set included. So
    such a data set is a test set unless the model in the folder `model` was trained on it.
    """
    if name:
        return _AllSplits(data) if name == ALL and ALL not in data.splits else data[name]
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
        return _AllSplits(data)
    if "validation" not in held_out and len(held_out) > 1:
        raise UserError(f"{data.folder}: choose a --split from {', '.join([*data.splits, ALL])}")
    split = data["validation" if "validation" in held_out else held_out[0]]
    if len(data.splits) > 1:
        say(f"{data.folder}: scoring '{split.name}'; --split chooses from {', '.join(data.splits)}")
    elif split.name == "train" and _trained_on(model, data):
        say(f"warning: {data.folder}: holds only training data")
    return split


def left_out(split: Split, needs_text: bool = False) -> dict[str, int]:
    """Counts the corpus's utterances that no score of this split covers, by cause."""
    counts = {"without a transcript": int((~split.index["transcribed"]).sum()) * needs_text}
    whole = isinstance(split, _AllSplits) or len(DataSet(split.folder).splits) == 1
    if whole and (skipped := split.folder / SKIPPED).is_file():
        counts[f"in {SKIPPED}"] = len(skipped.read_bytes().splitlines())
    return {cause: count for cause, count in counts.items() if count}


def _trained_on(model: Path | None, data: DataSet) -> bool:
    """A stage's output is training data. A model records its data by fingerprint."""
    places = [model / CHECKSUMS.header, model.resolve().parent / "stage.json"] if model else []
    records = [file.read_bytes() for file in places if file.is_file()]
    if model and not records and data.drawn_validation is None:
        return True  # Both are too old to tell, and scoring training data is the worse mistake.
    return (data.folder.resolve().parent / "stage.json").is_file() or any(
        data.fingerprint[:16].encode() in record for record in records
    )


def _drawn(data: DataSet) -> bool:
    """Returns whether `prepare` chose the validation split.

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


def chosen(among: Sequence[int] | Indices, limit: int | None) -> list[int]:
    """Returns the indices to score. A limit keeps the same random ones every time."""
    if limit is not None and limit < 1:
        raise UserError(f"the limit must be at least 1, not {limit}")
    return sorted(np.random.default_rng(0).permutation(among)[:limit].tolist())


def item_of(label: Label) -> dict[str, Any]:
    """Returns the fields that every utterance's result starts with."""
    return {"id": label.id, "speaker": label.speaker, "language": label.language}


def transcribed(split: Split, limit: int | None) -> list[int]:
    if not split.index["transcribed"].any():
        raise UserError(f"{split.folder}: the split '{split.name}' has no transcripts")
    return chosen(np.flatnonzero(split.index["transcribed"]), limit)


def choose_prompts(split: Split, indices: list[int], seed: int) -> list[tuple[int | None, ...]]:
    """Returns each utterance's voice prompt, which is not its own audio, and a distractor.

    The distractor is by another speaker. It is the prompt if the speaker has no other utterance.
    """
    return [
        (own, other)
        if own is not None or other is None or _same_audio(split, index, other)
        else (other, None)
        for index, (own, other) in zip(indices, _draws(split, indices, seed), strict=True)
    ]


def choose_targets(split: Split, indices: list[int], seed: int) -> list[int]:
    """Returns, for each utterance, one by another speaker."""
    targets = [other for _, other in _draws(split, indices, seed) if other is not None]
    if len(targets) < len(indices):
        raise UserError(f"{split.folder}: the split '{split.name}' has only one speaker")
    return targets


def _draws(split: Split, indices: list[int], seed: int) -> Iterator[tuple[int | None, int | None]]:
    """Yields another utterance by the same speaker and one by another, avoiding silent ones."""
    if seed < 0:
        raise UserError(f"the seed must be at least 0, not {seed}")
    rng = np.random.default_rng(seed)
    for index in indices:
        other = _other_speaker(split.speakers, index, rng)
        yield _same_speaker(split, index, rng), other


def _same_speaker(split: Split, index: int, rng: np.random.Generator) -> int | None:
    among, refused = split.speakers.of(index), index
    while len(among := among[among != refused]):
        if not _same_audio(split, index, pick := int(rng.choice(among))):
            return pick
        refused = pick
    return None


def _same_audio(split: Split, one: int, other: int) -> bool:
    """A corpus may list a recording twice."""
    if split.index["samples"][one] != split.index["samples"][other]:
        return False
    return split.read("audio", one) == split.read("audio", other)


def _other_speaker(speakers: SpeakerIndex, index: int, rng: np.random.Generator) -> int | None:
    same = speakers.of(index)[:1]  # Empty for a speaker who is silent throughout.
    if len(speakers) == len(same):
        return None
    other = int(rng.integers(len(speakers) - len(same)))
    return int(rng.choice(speakers[other + int((speakers[other][0] >= same).any())]))
