"""The quickstart's stages by name, on hums, with a model that compiles in a moment."""

from dataclasses import dataclass, replace

import grain
import numpy as np

from tests.toys import SPECTRAL, TEXT, random_weights
from tests.unistream import toys
from unistream_jax.corpus.synthetic import VOICES, hum_corpus
from unistream_jax.losses.term import Term
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.recipes.experiment import Experiment, Stage
from unistream_jax.recipes.model_stage import ModelStage
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.unistream.config import ModelConfig
from unistream_jax.unistream.model import Sampling
from unistream_jax.weights.model_folder import ModelFolder

CONFIG = ModelConfig(SPECTRAL, toys.NETWORK, toys.ASR, toys.TTS, Sampling(steps=1))


def random_model(seed=0):
    parts = vars(CONFIG)
    return ModelFolder(parts, random_weights(ModelFolder(parts).init_params, seed), TEXT)


MODEL = random_model()


@dataclass(frozen=True, kw_only=True)
class Corpus(Stage):
    output = "data"

    def run(self, run):
        splits = ("train", "validation", "test-words", "test-sentences")
        hums = (
            replace(hum, split=splits[n // 2], speaker=VOICES[n % 2])
            for n, hum in enumerate(hum_corpus(8, 0))
        )
        store_utterances(hums, run.output(self.name))


def objective(params, constants, batch, key):
    return {"error": Term(((batch @ params["fit"]["kernel"]) ** 2).sum(), 1.0)}


@dataclass(frozen=True, kw_only=True)
class Fit(ModelStage):
    def starting_point(self, run):
        return MODEL

    def learner(self, run, start):
        return Learner(lambda key: {"fit": {"kernel": np.eye(4, dtype="f")}}, objective)

    def feed(self, run, start, share=None):
        return Feed(grain.MapDataset.range(100).map(lambda _: self.blank_batch(start)))

    def blank_batch(self, start):
        return np.ones((self.rows, 4), np.float32)


def experiment():
    training = Training(4, log_every=1, checkpoint_every=1)
    stages = Corpus(name="corpus"), Fit(name="export", rows=8, training=training)
    return Experiment(stages, parallelism=Parallelism())
