"""The stages that make a data set, label it and train an aligner for it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unistream_jax.audio.files import encode_flac
from unistream_jax.corpus.label import Labelling, label
from unistream_jax.corpus.label_sources import runs_in_pytorch
from unistream_jax.corpus.parts import Encoding, Workers, run_parts
from unistream_jax.corpus.prepare import prepare
from unistream_jax.corpus.readers.formats import reader
from unistream_jax.corpus.readers.split_names import chance
from unistream_jax.corpus.sources import source_fingerprint
from unistream_jax.corpus.synthetic import hum_corpus, read_aloud, synthesize_corpus
from unistream_jax.data import shards
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.ctc_batches import CtcBatch, CtcSampler, require_ctc_length
from unistream_jax.data.labels import Label
from unistream_jax.data.packing import Share
from unistream_jax.data.rejections import DataRequirement
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.data.utterance import Utterance
from unistream_jax.errors import UserError
from unistream_jax.layers.execution import compute_dtype
from unistream_jax.locations import locate
from unistream_jax.progress import tracked
from unistream_jax.recipes.experiment import DataStage, Run, Stage
from unistream_jax.recipes.model_stage import ModelStage
from unistream_jax.recipes.stage_inputs import path_fingerprints
from unistream_jax.schema import require_positive, require_range
from unistream_jax.speech.ctc_aligner import CtcAlignerConfig, CtcAlignerObjective
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.train import hosts
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.weights.import_export import fetch
from unistream_jax.weights.model_folder import ModelFolder


class Hosts(Workers):
    """The hosts of this JAX job, which share the parts of a data set."""

    on_leader = staticmethod(hosts.on_leader)
    on_each = staticmethod(hosts.on_each)

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()


@dataclass(frozen=True, kw_only=True)
class PrepareStage(Stage):
    """Turns a corpus into a data set, as `unistream prepare` does, on all hosts.

    Under the name `corpus`, its output is the data of the later stages.

    Attributes:
        sources: Manifests or folders: `gs://` paths, or local ones that every host sees.
        format: A built-in format, or one from `register_reader`. By default, it is detected.
        subset: GigaSpeech's XS, S, M, L or XL, or VCTK's mic1 or mic2.
        split: A split for all utterances, in place of the corpus's own.
        language: The language of the utterances whose corpus names none, such as "de".
        validation_share: The share that is held out, unless the corpus has a validation set.
        aligner: The source of missing word timestamps. With None, they stay missing.
        jobs: The number of threads on each host; by default, one for each core.
    """

    name: str = "prepare"
    sources: tuple[str, ...] = ()
    format: str | None = None
    subset: str | None = None
    split: str | None = None
    language: str = ""
    validation_share: float = 0.1
    aligner: str | None = None
    jobs: int | None = None

    output = "data"
    output_format = shards.FORMAT
    on_all_hosts = True
    redoes_changed_parts = True

    def __post_init__(self) -> None:
        reader(self.format, self.subset)
        for source in self.sources:  # Now, and not after the job has waited in a queue.
            locate(source)

    @property
    def loads_pytorch(self) -> bool:
        return self.aligner is not None and runs_in_pytorch(self.aligner)

    def outside_inputs(self) -> dict[str, str]:
        found = path_fingerprints([self.aligner])
        with contextlib.suppress(UserError):  # The corpus is gone.
            sources = [*map(locate, self.sources)]
            found[", ".join(self.sources)] = source_fingerprint(sources, self.format, self.subset)
        return found

    def run(self, run: Run) -> None:
        if not self.sources:
            raise UserError(f"name the corpus, as in: {self.name}.sources='[\"/data/corpus\"]'")
        prepare(
            [*map(locate, self.sources)],
            self.format,
            run.output(self.name),
            self.validation_share,
            self.aligner,
            subset=self.subset,
            split=self.split,
            language=self.language,
            jobs=self.jobs,
            workers=Hosts(),
        )


@dataclass(frozen=True, kw_only=True)
class LabelStage(Stage):
    """Votes on transcripts, merges timestamps and filters, as `unistream label` does.

    Under the name `corpus`, its output is the data of the later stages.

    Attributes:
        source: The stage whose data set is labelled.
        settings: The sources of hypotheses and timestamps, and the filters.
        jobs: The number of threads on each host; by default, one for each core.
    """

    name: str = "corpus"
    source: str = "prepare"
    settings: Labelling = Labelling()
    jobs: int | None = None

    output = "data"
    output_format = shards.FORMAT
    on_all_hosts = True

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.source,)

    def outside_inputs(self) -> dict[str, str]:
        settings = self.settings
        reference = path_fingerprints([settings.reference], re.escape(shards.FORMAT.header))
        return reference | path_fingerprints([*settings.hypotheses, *settings.times])

    @property
    def loads_pytorch(self) -> bool:
        return any(map(runs_in_pytorch, (*self.settings.hypotheses, *self.settings.times)))

    def run(self, run: Run) -> None:
        data = DataSet(run.output(self.source))
        label(data, run.output(self.name), self.settings, self.jobs, Hosts())


@dataclass(frozen=True, kw_only=True)
class CtcStage(DataStage, ModelStage):
    """A stage that trains on `CtcBatch`es."""

    row_tokens: int
    augmentation: Augmentation = Augmentation(delay=True)

    def __post_init__(self) -> None:
        CtcSampler.check_size(self.rows, self.row_tokens)

    def data_requirements(self, run: Run) -> list[DataRequirement]:
        limits = {f"{self.name}.row_tokens": self.row_tokens}
        return [DataRequirement(self.name, run.sample(self.name), limits, require_ctc_length)]

    def blank_batch(self, start: ModelFolder) -> CtcBatch:
        return CtcBatch.empty(self.rows, self.row_tokens)


@dataclass(frozen=True, kw_only=True)
class EncodingStage(DataStage):
    """A stage that stores a frozen network's outputs for each utterance of a data set."""

    views: int = 1
    jobs: int | None = None

    output = "data"
    output_format = shards.FORMAT
    on_all_hosts = True

    def __post_init__(self) -> None:
        require_positive(self, "views")

    def encode(
        self, run: Run, views: Callable[..., Any], columns: Callable[..., Any], shared: int = 1
    ) -> None:
        """Stores `columns(group)` for groups of each utterance's `views(split, index, seed)`."""
        seeded = functools.partial(views, seed=run.experiment.seed)
        job = Encoding(run.data(self), self.views, seeded, columns, shared_views=shared)
        run_parts(job, run.output(self.name), self.name, self.jobs, Hosts())


@dataclass(frozen=True, kw_only=True)
class AlignerStage(CtcStage):
    """Trains a CTC aligner. It needs transcripts, in any language, and no timestamps.

    Attributes:
        model: The network's size.
        row_tokens: The length of a row in the aligner's frames, of which a second has 25.
        augmentation: The random changes to the training audio.
    """

    name: str = "aligner"
    model: CtcAlignerConfig = CtcAlignerConfig()
    row_tokens: int = 450

    def starting_point(self, run: Run) -> ModelFolder:
        return ModelFolder({"speller": self.model})

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        objective = CtcAlignerObjective(self.model, compute_dtype(self.training.precision))
        return Learner(start.init_params, objective, work=CtcBatch.work)

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        sources = CtcSampler.of(run.data(self).training_splits, self.row_tokens, self.augmentation)
        return self.drawn(run, sources, lambda source, key: source.batch(self.rows, key, share))

    def input_seconds(self, run: Run) -> float:
        return CtcSampler.seconds(self.rows, self.row_tokens)


@dataclass(frozen=True, kw_only=True)
class PiperCorpusStage(Stage):
    """Synthesizes a corpus of sentences, digit strings and random words with two Piper voices.

    Attributes:
        utterances: The number of training utterances.
        held_out: The number in each of the splits validation, test-words and test-sentences.
    """

    name: str = "corpus"
    utterances: int = 1400
    held_out: int = 80
    output = "data"

    def __post_init__(self) -> None:
        require_positive(self, "utterances", "held_out")

    def run(self, run: Run) -> None:
        corpus = synthesize_corpus(self.utterances, self.held_out, run.experiment.seed)
        store_utterances(corpus, run.output(self.name), self.utterances + 3 * self.held_out)


@dataclass(frozen=True, kw_only=True)
class PiperReadingStage(DataStage):
    """Synthesizes English TTS data: two Piper voices read phrases from a data set's transcripts.

    A few hours of transcripts hold too few distinct words to teach how spelling sounds, so some
    words are replaced by others from a text tokenizer's vocabulary. Piper's sampling noise is off,
    so that the text alone decides timing and pitch.

    Attributes:
        utterances: The number of training utterances, of about 3.7 s each.
        held_out: The number of validation utterances, from the validation transcripts.
        words: A hub id or folder with a `tokenizer.json`, whose whole words are the replacements.
        new_word_share: The share of words that are replaced.
    """

    name: str = "reading"
    utterances: int = 4000
    held_out: int = 100
    words: str = "google-bert/bert-base-uncased"
    new_word_share: float = 0.25

    output = "data"
    output_format = shards.FORMAT

    def __post_init__(self) -> None:
        require_positive(self, "utterances", "held_out")
        require_range(self, 0, 1, "new_word_share")

    def run(self, run: Run) -> None:
        tokenizer = TextTokenizer.open(fetch(self.words, ["tokenizer.json"]) / "tokenizer.json")
        tokens = (" ".join(tokenizer.decode_words([token])) for token in range(tokenizer.size))
        # Most shorter tokens are abbreviations or parts of words.
        words = [token for token in tokens if re.fullmatch("[a-z]{4,}", token)]
        if not words:
            raise UserError(f"{self.words}: its tokenizer has no English words")
        texts = {
            name: found
            for name, split in run.data(self).training_splits.items()
            if (found := [label.text for label in split.sample_labels() if label.text])
        }
        if "train" not in texts:
            raise UserError(f"{self.name}: the training data has no transcripts")
        counts = {name: self.utterances if name == "train" else self.held_out for name in texts}
        corpus = read_aloud(texts, counts, words, self.new_word_share, run.experiment.seed)
        store_utterances(corpus, run.output(self.name), sum(counts.values()))


@dataclass(frozen=True, kw_only=True)
class HumCorpusStage(Stage):
    """Synthesizes a toy corpus of four hummed words in two voices, without any download.

    Attributes:
        utterances: The number of utterances, of which a fifth are held out.
        languages: Toy languages from "up" and "down", which hum the same text differently.
    """

    name: str = "corpus"
    utterances: int = 100
    languages: tuple[str, ...] | None = None
    output = "data"

    def __post_init__(self) -> None:
        require_positive(self, "utterances")

    def run(self, run: Run) -> None:
        corpus = list(hum_corpus(self.utterances, run.experiment.seed, self.languages or ("",)))
        by_chance = sorted(corpus, key=lambda item: chance(item.id))
        held_out = {item.id for item in by_chance[: len(corpus) // 5]}
        split = (replace(x, split="validation") if x.id in held_out else x for x in corpus)
        store_utterances(split, run.output(self.name), len(corpus))


def store_utterances(corpus: Iterable[Utterance], out: Path, total: int | None = None) -> DataSet:
    """Writes a stage's data set of utterances that hold their own samples."""
    with write_data_set(out) as writer:
        for item in tracked(corpus, out.parent.name, total, "utterances"):
            assert isinstance(item.audio, np.ndarray)
            untimed = item.text if item.words is None else ""
            label = Label(
                item.id, item.speaker, len(item.audio), item.words, untimed, item.language
            )
            writer.add(item.split or "train", label, audio=encode_flac(item.audio))
    return DataSet(out)
