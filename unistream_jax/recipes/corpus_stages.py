"""Stages that make a corpus, for experiments that need no data set."""

from dataclasses import dataclass

from unistream_jax.corpora.piper import synthesize_corpus
from unistream_jax.corpora.tones import hum_corpus
from unistream_jax.recipes.experiment import Run, Stage
from unistream_jax.recipes.prepare import choose_validation, store_utterances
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
        store_utterances(corpus, run.output(self.name), len(corpus), choose_validation(corpus, 0.2))
