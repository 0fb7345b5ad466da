"""Which utterances an evaluation scores, and with which voices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unistream_jax.data.index import Indices, Speakers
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


def choose_prompts(split: Split, indices: list[int], seed: int) -> list[tuple[int, int | None]]:
    """For each utterance: another by its speaker if there is one, and one by someone else."""
    if seed < 0:
        raise UserError(f"the seed must be at least 0, not {seed}")
    rng, speakers, prompts = np.random.default_rng(seed), Speakers(split.index), []
    for index in indices:
        same, rival = speakers.of(index), None
        if len(speakers) > 1:
            other = int(rng.integers(len(speakers) - 1))
            rival = int(rng.choice(speakers[other + (speakers[other][0] >= same[0])]))
        prompts.append((int(rng.choice(same[same != index] if len(same) > 1 else same)), rival))
    return prompts
