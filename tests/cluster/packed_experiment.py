"""Real shards, packing and training loop, around a model that compiles in a moment.

Its log has `ids`, a checksum of the examples that each step saw, in their order.
"""

import os
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.data.utterance import Word
from unistream_jax.folders import new_folder
from unistream_jax.losses.term import Term, masked_term
from unistream_jax.recipes.experiment import Experiment, Stage, TrainingStage
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.train import hosts
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.feed import Feed
from unistream_jax.train.loop import train
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.unistream.batches import AsrTask, Source
from unistream_jax.unistream.feed import RowSource, encode_latents, training_stream
from unistream_jax.unistream.layouts import SpecialTokens
from unistream_jax.weights.tensor_files import write_tensors

TASK = AsrTask(sources=(Source("latents"),), rows=4, row_length=48)


@dataclass(frozen=True, kw_only=True)
class Latents(Stage):
    output = "data"

    def run(self, run):
        rng = np.random.default_rng(0)
        with write_data_set(run.output(self.name)) as writer:
            for n, frames in enumerate(rng.integers(2, 20, 150).tolist()):
                label = Label(str(n), "x", 3200 * frames, (Word("1", 0.0, 0.2),))
                writer.add("train", label, latents=encode_latents(rng.normal(size=(frames, 192))))


def objective(params, constants, rows, key):
    error = rows.semantic @ params["fit"]["kernel"] - rows.acoustic + jax.random.normal(key, (64,))
    places = jnp.arange(rows.examples.size, dtype=jnp.uint32).reshape(rows.examples.shape)
    ids = jnp.sum((rows.examples * (2 * places + 1)) % 10_007).astype(jnp.float32)
    return {"error": masked_term((error**2).mean(-1), rows.segments > 0), "ids": Term(ids, 1.0)}


@dataclass(frozen=True, kw_only=True)
class Fit(TrainingStage):
    output = "model"
    batch_rows = property(lambda self: {"rows": TASK.rows})

    def with_more_rows(self, factor):
        return self

    def dry_run(self, run, devices):
        raise NotImplementedError

    def run(self, run):
        def init(key):
            return {"fit": {"kernel": jax.random.normal(key, (128, 64))}}

        def paced(batch):
            time.sleep(float(os.environ.get("PACE", 0)))
            assert len(batch.tokens) == TASK.rows // jax.process_count()
            return batch

        trainer = Trainer(
            Learner(init, objective, {"ids": 0}), self.training, run.experiment.parallelism
        )
        split = DataSet(run.output("latents"))["train"]
        source = RowSource(split, TASK, TextTokenizer.of_size(9), SpecialTokens.after(9), 0)
        stream = training_stream([source], [1], TASK.rows, 0, trainer.share).map(paced)
        weights = hosts.gather(train(trainer, Feed(stream), run.folder(self.name)).trainable)

        def save():
            with new_folder(run.output(self.name)) as scratch:
                write_tensors(scratch, weights)

        hosts.on_leader(save)


def experiment():
    training = Training(60, 0.05, log_every=1, checkpoint_every=10)
    stages = Latents(name="latents"), Fit(name="fit", training=training)
    return Experiment(stages, parallelism=Parallelism(fsdp="all"))
