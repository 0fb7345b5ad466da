"""Makes a data set with voted transcripts and merged timestamps, which shares another's audio."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path

import numpy as np

from unistream_jax.audio.timebase import Samples
from unistream_jax.batching import in_groups
from unistream_jax.corpus import label_report
from unistream_jax.corpus.label_sources import (
    GROUP_SECONDS,
    Aligners,
    Clips,
    LabelSource,
    open_label_source,
)
from unistream_jax.corpus.labeller import Filters, Labeller, LabelOutcome, fit_error_models
from unistream_jax.corpus.parts import DataJob, Part, Workers, run_parts
from unistream_jax.corpus.sources import file_versions
from unistream_jax.data.shard_writer import PartWriter
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.data.utterance import checked_language, is_test
from unistream_jax.errors import Rejected, UserError
from unistream_jax.labels.merge import TimingErrorModel
from unistream_jax.resume import digest
from unistream_jax.torch_models.recognizers import DEFAULT_MODEL

_NO_AUDIO: Samples = np.zeros(0, np.float32)
_TASK_UTTERANCES = 16  # Neighbours, which a bucket gives in one request.
_Item = tuple[int, LabelOutcome, Samples]


@dataclass(frozen=True)
class Labelling:
    """The settings of `label`.

    A source is a hub id, a model's folder, a file, a folder of TextGrids, or "stored".

    Attributes:
        hypotheses: No sources, or two whose ASR hypotheses vote with each transcript.
        times: The sources of word timestamps, which are merged.
        reference: A data set with true timestamps, on which the merge's weights are fitted.
        filters: The limits within which an utterance is kept.
        language: The language of the utterances that have none, such as "de".
    """

    hypotheses: tuple[str, ...] = ()
    times: tuple[str, ...] = (DEFAULT_MODEL,)
    reference: str = ""
    filters: Filters = Filters()
    language: str = ""

    def __post_init__(self) -> None:
        checked_language(self.language)
        if len(self.hypotheses) not in (0, 2) or len(set(self.hypotheses)) == 1:
            raise UserError("a vote needs exactly two different sources of hypotheses")
        if not self.times or len(set(self.times)) < len(self.times):
            raise UserError("word timestamps need one or more different sources")


def label(
    data: DataSet,
    out: Path,
    settings: Labelling,
    jobs: int | None = None,
    workers: Workers = Workers(),
) -> DataSet:
    """Writes a labelled copy of `data` to `out`, with a report. It resumes if it is run again."""
    return run_parts(_Labelling(data, settings), out, "label", jobs, workers)


@dataclass
class _Labelling(DataJob):
    data: DataSet
    settings: Labelling
    error_models: dict[str, TimingErrorModel] = field(default_factory=dict)

    @functools.cached_property
    def _sources(self) -> tuple[list[LabelSource], list[LabelSource]]:
        """The sources of hypotheses and of timestamps. One that gives both is loaded once."""
        opened, settings = functools.cache(open_label_source), self.settings
        return [*map(opened, settings.hypotheses)], [*map(opened, settings.times)]

    def parts(self) -> Iterator[tuple[Part, int]]:
        """Yields a part for each shard."""
        (_, aligners), settings = self._sources, self.settings
        self.error_models = {source.name: source.error_model for source in aligners}
        if settings.reference:
            self.error_models = fit_error_models(aligners, DataSet(settings.reference))
        names = *settings.hypotheses, *settings.times
        shared = {
            "data": self.data.fingerprint,
            "settings": asdict(settings),
            "files": [digest(file_versions(name), 64) for name in names],
            "trusts": {name: astuple(model) for name, model in self.error_models.items()},
        }
        for name, split in self.data.splits.items():
            _, starts, counts = np.unique(split.index["shard"], True, return_counts=True)
            for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                yield shared | {"split": name, "start": start, "count": count}, count

    def tasks(self, part: Part) -> Iterable[tuple[Split, np.ndarray, bool]]:
        reads_audio = any(source.reads_audio for each in self._sources for source in each)
        indices = part["start"] + np.arange(part["count"])
        runs = np.split(indices, range(_TASK_UTTERANCES, len(indices), _TASK_UTTERANCES))
        return ((self.data[part["split"]], run, reads_audio) for run in runs)

    def work(self, task: tuple[Split, np.ndarray, bool]) -> list[_Item]:
        split, indices, reads_audio = task
        split, items = split.holding(["audio"], indices) if reads_audio else split, []
        outcomes = map(LabelOutcome, split.read_labels(indices))
        for index, outcome in zip(indices.tolist(), outcomes, strict=True):
            try:
                if not is_test(split.name):
                    self.settings.filters.check_duration(outcome.label)
            except Rejected as reason:
                outcome.dropped = str(reason)
            audio = split.audio(index) if reads_audio and not outcome.dropped else _NO_AUDIO
            items.append((int(split.index["record"][index]), outcome, audio))
        return items

    def write(self, part: Part, results: Iterator[_Item], writer: PartWriter) -> None:
        split = self.data[part["split"]]
        fitted = {name: TimingErrorModel(*map(tuple, x)) for name, x in part["trusts"].items()}
        (hypotheses, sources), filters = self._sources, self.settings.filters
        aligners = Aligners(sources, fitted, filters.min_score)
        labeller = Labeller(hypotheses, aligners, filters, checked_language(self.settings.language))
        for group in in_groups(results, lambda item: item[1].label.seconds, GROUP_SECONDS):
            todo = [(outcome.label, audio) for _, outcome, audio in group if not outcome.dropped]
            clips = Clips([label for label, _ in todo], [audio for _, audio in todo])
            decided = iter(labeller(clips, is_test(split.name)) if todo else ())
            for record, outcome, _ in group:
                outcome = outcome if outcome.dropped else next(decided)
                label_report.count(writer.receipt.tally, split.name, outcome)
                if outcome.dropped:
                    writer.receipt.skipped.append(f"{outcome.label.id}: {outcome.dropped}")
                else:
                    writer.add(split.name, outcome.label, record)
        if writer.receipt.entries:
            shard = int(split.index["shard"][part["start"]])
            writer.link(split, "audio", shard, self.data.fingerprint)

    def drawn_validation(self) -> bool | None:
        return self.data.drawn_validation

    def conclude(self, scratch: Path) -> None:
        label_report.write(scratch, asdict(self.settings), self.error_models)
