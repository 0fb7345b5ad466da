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

    sources: Positional[list[Path]]
    """One or more: a manifest for jsonl, and otherwise a corpus's folder."""
    format: Literal["jsonl", "librispeech", "an4", "folder", "named", "common_voice"]
    out: str
    """A new folder for the data set."""
    validation_share: float = 0.1
    """The share of speakers to hold out; of utterances, where speakers are too few."""
    aligner: str = "facebook/wav2vec2-base-960h"
    """The wav2vec2 CTC model that supplies missing word times: a hub id or a folder."""
    align: bool = True
    """Only Uni-Stream needs word times. --no-align is far faster, and takes any language."""

    def run(self) -> None:
        from unistream_jax.recipes.prepare import prepare

        if not self.sources:
            raise UserError("prepare needs a manifest or a folder to read")
        out, aligner = locate(self.out), self.aligner if self.align else None
        result = prepare(self.sources, self.format, out, self.validation_share, aligner)
        for name, split in result.data.splits.items():
            speakers = len({label.speaker for label in split.labels})
            hours = split.summary.seconds / 3600
            print(f"{name}: {len(split)} utterances, {speakers} speakers, {hours:.3f} h")
        if result.problems:
            raise UserError(
                f"{self.out}: written and usable, but without {len(result.problems)} bad item(s), "
                f"listed in {out / 'skipped.txt'}"
            )
