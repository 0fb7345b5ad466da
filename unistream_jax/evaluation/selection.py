"""Which utterances an evaluation scores, and with which voices."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unistream_jax.data.index import Indices, SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError


def chosen(among: Sequence[int] | Indices, limit: int | None) -> list[int]:
    """With a limit, the same random ones every time."""
    if limit is not None and limit < 1:
        raise UserError(f"the limit must be at least 1, not {limit}")
    return sorted(np.random.default_rng(0).permutation(among)[:limit].tolist())


def item_of(label: Label) -> dict[str, Any]:
    """The start of an utterance's result."""
    return {"id": label.id, "speaker": label.speaker, "language": label.language}


def transcribed(split: Split, limit: int | None) -> list[int]:
    if not split.index["transcribed"].any():
        raise UserError(f"{split.folder}: the split '{split.name}' has no transcripts")
    return chosen(np.flatnonzero(split.index["transcribed"]), limit)


def choose_prompts(split: Split, indices: list[int], seed: int) -> list[tuple[int | None, ...]]:
    """For each utterance, a voice prompt that is not its own audio, and one by someone else.

    Where its speaker has no other utterance, the one by someone else is the prompt.
    """
    return [
        (own, other)
        if own is not None or other is None or _same_audio(split, index, other)
        else (other, None)
        for index, (own, other) in zip(indices, _draws(split, indices, seed), strict=True)
    ]


def choose_targets(split: Split, indices: list[int], seed: int) -> list[int]:
    """For each utterance, one by another speaker."""
    targets = [other for _, other in _draws(split, indices, seed) if other is not None]
    if len(targets) < len(indices):
        raise UserError(f"{split.folder}: the split '{split.name}' has only one speaker")
    return targets


def _draws(split: Split, indices: list[int], seed: int) -> Iterator[tuple[int | None, int | None]]:
    """Another utterance by the same speaker, and one by another. Neither is known to be silent."""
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
