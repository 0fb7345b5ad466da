"""Stages that make a corpus, for experiments that need no data set."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unistream_jax.audio.files import encode_flac
from unistream_jax.corpora.piper import synthesize_corpus
from unistream_jax.corpora.splits import chance
from unistream_jax.corpora.tones import hum_corpus
from unistream_jax.corpora.utterance import Utterance
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.progress import tracked
from unistream_jax.recipes.experiment import Run, Stage
from unistream_jax.schema import require_positive


@dataclass(frozen=True, kw_only=True)
class PiperCorpusStage(Stage):
    """Two Piper voices read sentences, digit strings and random word orders."""

    name: str = "corpus"
    utterances: int = 1400
    held_out: int = 80  # In each of the splits validation, test-words and test-sentences.
    output = "data"

    def __post_init__(self) -> None:
        require_positive(self, "utterances", "held_out")

    def run(self, run: Run) -> None:
        corpus = synthesize_corpus(self.utterances, self.held_out, run.experiment.seed)
        store_utterances(corpus, run.output(self.name), self.utterances + 3 * self.held_out)


@dataclass(frozen=True, kw_only=True)
class HumCorpusStage(Stage):
    """Four hummed words in two voices."""

    name: str = "corpus"
    utterances: int = 100
    languages: tuple[str, ...] | None = None  # Of "up" and "down", which hum a text differently.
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
    """For utterances that hold their samples."""
    with write_data_set(out) as writer:
        for item in tracked(corpus, "corpus", total):
            assert isinstance(item.audio, np.ndarray)
            untimed = item.text if item.words is None else ""
            label = Label(
                item.id, item.speaker, len(item.audio), item.words, untimed, item.language
            )
            writer.add(item.split or "train", label, audio=encode_flac(item.audio))
    return DataSet(out)
