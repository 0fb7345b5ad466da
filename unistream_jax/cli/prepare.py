"""`unistream prepare`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from unistream_jax.errors import UserError
from unistream_jax.locations import locate


@dataclass(frozen=True)
class Prepare:
    """Turn a corpus into record shards with word times."""

    source: Positional[Path]
    """A manifest for jsonl; otherwise the corpus's folder."""
    format: Literal["jsonl", "librispeech", "an4", "folder"]
    out: str
    """A new folder for the data set."""
    validation_share: float = 0.1
    """The share of speakers to hold out; of utterances, where speakers are too few."""
    aligner: str = "facebook/wav2vec2-base-960h"
    """The wav2vec2 CTC model that supplies missing word times: a hub id or a folder."""

    def run(self) -> None:
        from unistream_jax.recipes.prepare import prepare

        out = locate(self.out)
        result = prepare(self.source, self.format, out, self.validation_share, self.aligner)
        for name, split in result.data.splits.items():
            speakers = len({label.speaker for label in split.labels})
            hours = split.summary.seconds / 3600
            print(f"{name}: {len(split)} utterances, {speakers} speakers, {hours:.3f} h")
        if result.problems:
            raise UserError(
                f"{self.out}: written and usable, but without {len(result.problems)} bad item(s), "
                f"listed in {out / 'skipped.txt'}"
            )
