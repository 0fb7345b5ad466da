"""Which utterances an evaluation scores."""

import numpy as np

from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError


def transcribed(split: Split, limit: int | None) -> list[int]:
    """Indices of the utterances with words; with a limit, the same random ones every time."""
    if limit is not None and limit < 1:
        raise UserError(f"the limit must be at least 1, not {limit}")
    indices = [index for index, label in enumerate(split.labels) if label.words]
    if not indices:
        raise UserError(f"{split.folder}: the split '{split.name}' has no transcripts")
    return sorted(np.random.default_rng(0).permutation(indices)[:limit].tolist())
