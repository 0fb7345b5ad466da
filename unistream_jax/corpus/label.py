"""From a data set to one with voted transcripts and merged word times. They share their audio."""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from unistream_jax.audio.timebase import Samples
from unistream_jax.batching import in_groups
from unistream_jax.corpus import label_report
from unistream_jax.corpus.aligners import Aligners
from unistream_jax.corpus.label_sources import GROUP_SECONDS, Clips, LabelSource, open_label_source
from unistream_jax.corpus.labeller import Labeller, LabelOutcome, fit_error_models
from unistream_jax.corpus.parts import DataJob, Part, Workers, run_parts
from unistream_jax.corpus.sources import file_versions
from unistream_jax.corpus.transcripts import checked_language, is_test
from unistream_jax.data.filters import Filters
from unistream_jax.data.shard_writer import PartWriter
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.errors import Rejected, UserError
from unistream_jax.labels.merge import TimingErrorModel
from unistream_jax.torch_models.wav2vec2 import DEFAULT_MODEL

_NO_AUDIO: Samples = np.zeros(0, np.float32)
_TASK_UTTERANCES = 16  # Neighbours, which a bucket gives in one request.
_Item = tuple[int, LabelOutcome, Samples]


@dataclass(frozen=True)
class Labelling:
    """A source is a hub id, a model's folder, a file, a folder of TextGrids, or "stored"."""

    hypotheses: tuple[str, ...] = ()
    times: tuple[str, ...] = (DEFAULT_MODEL,)
    reference: str = ""  # A data set with true word times, to fit the merge's weights on.
    filters: Filters = Filters()
    language: str = ""  # Of the utterances that have none.

    def __post_init__(self) -> None:
        checked_language(self.language)
        if len(self.hypotheses) not in (0, 2) or len(set(self.hypotheses)) == 1:
            raise UserError("a vote needs exactly two different sources of hypotheses")
        if not self.times or len(set(self.times)) < len(self.times):
            raise UserError("word times need one or more different sources")


def label(
    data: DataSet,
    out: Path,
    settings: Labelling,
    jobs: int | None = None,
    crew: Workers = Workers(),
) -> DataSet:
    return run_parts(_Labelling(data, settings), out, "label", jobs, crew)


@dataclass
class _Labelling(DataJob):
    data: DataSet
    settings: Labelling

    def __post_init__(self) -> None:
        self._open = functools.cache(open_label_source)
        self._trusts: dict[str, TimingErrorModel] = {}

    @functools.cached_property
    def _sources(self) -> tuple[list[LabelSource], list[LabelSource]]:
        return [*map(self._open, self.settings.hypotheses)], [*map(self._open, self.settings.times)]

    def parts(self) -> Iterator[tuple[Part, int]]:
        """A part for each shard."""
        (_, timers), settings = self._sources, self.settings
        self._trusts = {source.name: source.trust for source in timers}
        if settings.reference:
            self._trusts = fit_error_models(timers, DataSet(settings.reference))
        shared = {
            "data": self.data.fingerprint,
            "settings": asdict(settings),
            "files": [_version(name) for name in (*settings.hypotheses, *settings.times)],
            "trusts": {name: [trust.error, trust.bias] for name, trust in self._trusts.items()},
        }
        for name, split in self.data.splits.items():
            _, starts, counts = np.unique(split.index["shard"], True, return_counts=True)
            for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                yield shared | {"split": name, "start": start, "count": count}, count

    def tasks(self, part: Part) -> Iterable[tuple[Split, np.ndarray, bool]]:
        listens = any(source.listens for each in self._sources for source in each)
        indices = part["start"] + np.arange(part["count"])
        runs = np.split(indices, range(_TASK_UTTERANCES, len(indices), _TASK_UTTERANCES))
        return ((self.data[part["split"]], run, listens) for run in runs)

    def work(self, task: tuple[Split, np.ndarray, bool]) -> list[_Item]:
        split, indices, listens = task
        labels = zip(indices.tolist(), split.read_labels(indices), strict=True)
        split = split.holding(["audio"], indices) if listens else split
        return [self._item(split, index, LabelOutcome(label), listens) for index, label in labels]

    def _item(self, split: Split, index: int, verdict: LabelOutcome, listens: bool) -> _Item:
        try:
            if not is_test(split.name):
                self.settings.filters.check_duration(verdict.label)
        except Rejected as reason:
            verdict.dropped = str(reason)
        audio = split.audio(index) if listens and not verdict.dropped else _NO_AUDIO
        return int(split.index["record"][index]), verdict, audio

    def write(self, part: Part, results: Iterator[_Item], writer: PartWriter) -> None:
        split = self.data[part["split"]]
        trusts = {
            name: TimingErrorModel(*map(tuple, trust)) for name, trust in part["trusts"].items()
        }
        (hypotheses, timers), filters = self._sources, self.settings.filters
        aligners = Aligners(timers, trusts, filters.min_score)
        labeller = Labeller(hypotheses, aligners, filters, checked_language(self.settings.language))
        for group in in_groups(results, lambda item: item[1].label.seconds, GROUP_SECONDS):
            todo = [(verdict.label, audio) for _, verdict, audio in group if not verdict.dropped]
            clips = Clips([label for label, _ in todo], [audio for _, audio in todo])
            decided = iter(labeller(clips, is_test(split.name)) if todo else ())
            for record, verdict, _ in group:
                verdict = verdict if verdict.dropped else next(decided)
                label_report.count(writer.receipt.tally, split.name, verdict)
                if verdict.dropped:
                    writer.receipt.skipped.append(f"{verdict.label.id}: {verdict.dropped}")
                else:
                    writer.add(split.name, verdict.label, record)
        if writer.receipt.entries:
            shard = int(split.index["shard"][part["start"]])
            writer.link(split, "audio", shard, self.data.fingerprint)

    def drawn_validation(self) -> bool | None:
        return self.data.drawn_validation

    def conclude(self, scratch: Path) -> None:
        label_report.write(scratch, asdict(self.settings), self._trusts)


def _version(name: str) -> str:
    """So that a run that resumes does not mix two versions of a file."""
    return hashlib.sha256(json.dumps(file_versions(name)).encode()).hexdigest()
