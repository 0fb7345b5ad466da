"""From a corpus to a data set: decode, split, align where word times are missing, store."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from unistream_jax.audio.files import decode_flac
from unistream_jax.audio.recording import Recording
from unistream_jax.audio.workers import DecoderProcesses
from unistream_jax.batching import in_groups
from unistream_jax.corpus import transcripts
from unistream_jax.corpus.clips import Segment, clips, origin, unreadable
from unistream_jax.corpus.duplicates import without_held_out_copies
from unistream_jax.corpus.label_sources import GROUP_SECONDS
from unistream_jax.corpus.parts import DataJob, Part, Workers, run_parts
from unistream_jax.corpus.readers.catalogue import Listed, catalogue, unlisted
from unistream_jax.corpus.readers.formats import read_corpus
from unistream_jax.corpus.readers.remote_audio import on_disk
from unistream_jax.corpus.readers.split_names import Items
from unistream_jax.corpus.readers.splits import Validation
from unistream_jax.corpus.sources import file_version, file_versions
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import PartWriter, Receipt
from unistream_jax.data.shards import DataSet
from unistream_jax.data.utterance import Problem, Utterance
from unistream_jax.errors import UserError
from unistream_jax.progress import say, tracked
from unistream_jax.threads import job_count
from unistream_jax.torch_models.wav2vec2 import DEFAULT_MODEL

PART_ITEMS = 512
_PRINTED_PROBLEMS = 20


class _Record(NamedTuple):
    origin: str
    split: str
    label: Label
    audio: bytes


def prepare(
    source: Path | Sequence[Path],
    corpus_format: str | None,
    out: Path,
    validation_share: float = 0.1,
    aligner: str | None = DEFAULT_MODEL,
    *,
    subset: str | None = None,
    split: str | None = None,
    language: str = "",
    jobs: int | None = None,
    crew: Workers = Workers(),
) -> DataSet:
    """Bad items are left out, and listed in `skipped.txt`. With no format, it is detected.

    With no `aligner`, a transcript that comes without word times is stored without them.
    """
    sources = source if isinstance(source, Sequence) else [source]
    items = read_corpus(sources, corpus_format, subset, split)
    validation, language = Validation(validation_share), transcripts.checked_language(language)
    with contextlib.closing(DecoderProcesses()) as workers:
        decode = functools.partial(workers.call, clips) if job_count(jobs) > 1 else clips
        job = _Preparing(items, validation, aligner, language, decode)
        return run_parts(job, out, "prepare", jobs, crew)


@dataclass
class _Preparing(DataJob):
    items: Items
    validation: Validation
    aligner: str | None
    language: str
    decode: Callable[[Recording, list[Utterance]], list[Segment | Problem]]
    problems: int = 0

    def __post_init__(self) -> None:
        # It keeps the version that a file had before it was read, until its part is written.
        self._version = functools.lru_cache(16 * PART_ITEMS)(file_version)
        self._aligner = transcripts.Aligner(self.aligner) if self.aligner else None

    def parts(self) -> Iterator[tuple[Part, int]]:
        aligner = self.aligner and [self.aligner, file_versions(self.aligner)]
        listing = catalogue(tracked(self.items, "listing"), self.validation)
        for files in in_groups(listing, len, PART_ITEMS):
            part = {"aligner": aligner, "language": self.language, "files": files}
            yield part, sum(map(len, files))

    def tasks(self, part: Part) -> Iterable[list[Listed]]:
        return part["files"]

    def work(self, task: list[Listed]) -> list[_Record | Problem]:
        items = [unlisted(entry) for entry in task]
        results: list[Segment | Problem] = [item for item in items if isinstance(item, Problem)]
        if utterances := [item for item in items if isinstance(item, Utterance)]:
            recording = utterances[0].audio
            assert isinstance(recording, Recording)
            self._version(str(recording.path))
            try:
                with on_disk(recording) as audio:
                    results += self.decode(audio, utterances)
            except UserError as error:
                results += unreadable(utterances, error)
        return [self._record(x) if isinstance(x, Segment) else x for x in results]

    def _record(self, clip: Segment) -> _Record | Problem:
        try:
            label = transcripts.labelled(clip.item, clip.samples, self.language)
        except UserError as error:
            return Problem(f"{origin(clip.item)}: {error}")
        return _Record(origin(clip.item), str(clip.item.split), label, clip.flac)

    def write(self, part: Part, results: Iterator[_Record | Problem], writer: PartWriter) -> None:
        def seconds(result: _Record | Problem) -> float:
            return result.label.seconds if isinstance(result, _Record) else 0

        for group in in_groups(results, seconds, GROUP_SECONDS if self.aligner else 0):
            for result in self._aligned(group):
                if isinstance(result, _Record):
                    writer.add(result.split, result.label, audio=result.audio)
                    continue
                writer.receipt.skipped.append(result.message)
                self.problems += 1
                if self.problems <= _PRINTED_PROBLEMS:
                    say(f"skipped {result.message}")
        names = {entry["audio"][0] for task in part["files"] for entry in task if "audio" in entry}
        writer.receipt.inputs = {name: self._version(name) for name in sorted(names)}

    def _aligned(self, group: list[_Record | Problem]) -> Iterator[_Record | Problem]:
        records = [result for result in group if isinstance(result, _Record)]
        labels: Sequence[Label | str] = (given := [record.label for record in records])
        if self._aligner:
            labels = self._aligner.timed(given, lambda n: decode_flac(records[n].audio))
        remaining = iter(labels)
        for result in group:
            if isinstance(result, Problem):
                yield result
            elif isinstance(label := next(remaining), str):
                yield Problem(f"{result.origin}: {label}")
            else:
                yield result._replace(label=label)

    def drawn_validation(self) -> bool:
        return self.validation.drawn

    def revised(self, out: Path, receipts: Callable[[], Iterator[Receipt]]) -> Iterator[Receipt]:
        return without_held_out_copies(out, receipts)
