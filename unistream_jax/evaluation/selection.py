"""Which utterances an evaluation scores, and with which voices."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError


def chosen(split: Split, limit: int | None, among: Sequence[int] | None = None) -> list[int]:
    """Indices of utterances; with a limit, the same random ones every time."""
    if limit is not None and limit < 1:
        raise UserError(f"the limit must be at least 1, not {limit}")
    return sorted(np.random.default_rng(0).permutation(among or len(split))[:limit].tolist())


def transcribed(split: Split, limit: int | None) -> list[int]:
    indices = [index for index, label in enumerate(split.labels) if label.text]
    if not indices:
        raise UserError(f"{split.folder}: the split '{split.name}' has no transcripts")
    return chosen(split, limit, indices)


def choose_prompts(split: Split, indices: list[int], seed: int) -> list[tuple[int, int | None]]:
    """For each utterance: another by its speaker if there is one, and one by someone else."""
    rng = np.random.default_rng(seed)
    by_speaker: dict[str, list[int]] = defaultdict(list)
    for index, label in enumerate(split.labels):
        by_speaker[label.speaker].append(index)
    prompts = []
    for index in indices:
        speaker = split.labels[index].speaker
        own = [other for other in by_speaker[speaker] if other != index] or [index]
        rivals = [name for name in by_speaker if name != speaker]
        rival = int(rng.choice(by_speaker[rivals[rng.integers(len(rivals))]])) if rivals else None
        prompts.append((int(rng.choice(own)), rival))
    return prompts
