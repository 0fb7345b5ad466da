"""The command `unistream prepare`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tyro.conf import Positional

from unistream_jax.errors import UserError
from unistream_jax.locations import locate

if TYPE_CHECKING:
    from unistream_jax.data.shards import DataSet


@dataclass(frozen=True)
class Prepare:
    """Turn a corpus into record shards with word timestamps. Run it again to resume."""

    sources: Positional[list[str]]
    """One or more manifests or folders, which may be gs:// paths."""
    out: str
    """A new folder for the data set."""
    format: str | None = None
    """The corpus's format, which by default is detected: jsonl, csv, tsv, ljspeech, audiofolder,
    parquet, webdataset, folder, named, mfa, librispeech, libritts, vctk, an4, common_voice,
    emilia, gigaspeech, kaldi, nemo, lhotse, or one that a plugin registers."""
    language: str = ""
    """The language of utterances whose corpus names none, such as de. It decides how numbers are
    spelled out."""
    validation_share: float = 0.1
    """About this share of the utterances is held out, as whole speakers where that is possible,
    unless the corpus has a validation set."""
    split: str | None = None
    """Put every utterance in this split, whatever the corpus and its folders are called. From
    `train`, a validation set is drawn."""
    aligner: str = "facebook/wav2vec2-base-960h"
    """The source of missing word timestamps: any that `label --times` takes."""
    align: bool = True
    """Add missing word timestamps, which only Uni-Stream needs. --no-align is far faster, and
    leaves them to `label`."""
    subset: str | None = None
    """The part to read: GigaSpeech's XS, S, M, L or XL (the default), or VCTK's mic1 (the
    default) or mic2."""
    jobs: int | None = None
    """The number of files to decode at once; by default, one for each core."""

    def run(self) -> None:
        from unistream_jax.corpus.prepare import prepare
        from unistream_jax.data.shard_writer import SKIPPED

        if not self.sources:
            raise UserError("prepare needs a manifest or a folder to read")
        data = prepare(
            [*map(locate, self.sources)],
            self.format and self.format.lower(),
            out := locate(self.out),
            self.validation_share,
            self.aligner if self.align else None,
            subset=self.subset,
            split=self.split,
            language=self.language,
            jobs=self.jobs,
        )
        print(*_summary(data), sep="\n", flush=True)
        if (out / SKIPPED).exists():
            with (out / SKIPPED).open("rb") as lines:
                count = sum(1 for _ in lines)
            raise UserError(
                f"{self.out}: written and usable, but without {count} bad item(s), "
                f"listed in {out / SKIPPED}"
            )


def _summary(data: "DataSet") -> Iterator[str]:
    total = transcribed = timed = speechless = 0
    for name, split in data.splits.items():
        hours, words = split.summary.seconds / 3600, split.index["words"]
        yield f"{name}: {len(split)} utterances, {len(split.speakers)} speakers, {hours:.3f} h"
        total, transcribed = total + len(split), transcribed + split.index["transcribed"].sum()
        timed, speechless = timed + int((words > 0).sum()), speechless + int((words == 0).sum())
    line = f"{transcribed} of {total} utterances have transcripts, and {timed} have timestamps"
    yield line + (f"; {speechless} hold no speech" if speechless else "")
    if not transcribed:
        yield "No transcript was found, so this data set can train neither ASR nor TTS."
    elif not timed:
        yield "Uni-Stream trains only on utterances with timestamps; `unistream label` adds them."
