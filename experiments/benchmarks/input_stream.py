"""How soon training starts on a very large data set, and how fast one host's batches come.

    python experiments/benchmarks/input_stream.py --utterances 20000000

The index is real and of that size. Its shards are links to one shard of made-up utterances, so
the records come from the page cache. The rows are the paper's, and the model is the toy.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax
import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, frame_count
from unistream_jax.corpus.synthetic import VOCABULARY
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import FORMAT, DataSet, DataSetHeader, SplitSummary, shard_name
from unistream_jax.data.utterance import Word
from unistream_jax.recipes.experiment import Experiment, Run, Stage
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.train.config import Training
from unistream_jax.unistream.batches import AsrTask, Source, TtsTask
from unistream_jax.unistream.feed import encode_latents
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.stages import UniStreamStage
from unistream_jax.weights.model_folder import ModelFolder

SHARD, SPEAKER_RUN = 8192, 20


def repeat_shard(folder: Path, utterances: int) -> None:
    """Extends a data set of one shard with links to it, each of which has speakers of its own."""
    entries = np.array(DataSet(folder)["train"].index)
    columns = [path.name.split(".")[1] for path in folder.glob("*.array_record")]
    shards = -(-utterances // len(entries))
    seconds = shards * DataSet(folder)["train"].summary.seconds
    with (folder / "train.index").open("ab") as index:
        for shard in range(1, shards):
            entries["shard"], entries["speaker"] = shard, entries["speaker"] + 1
            index.write(entries.tobytes())
            for column in columns:
                os.link(*(folder / shard_name("train", column, n) for n in (0, shard)))
    summary = SplitSummary(shards * len(entries), seconds, shards, tuple(sorted(columns)))
    FORMAT.write_header(folder, asdict(DataSetHeader("made up", {"train": summary})))


@dataclass(frozen=True, kw_only=True)
class RandomTokenizer(Stage):
    output = "model"

    def run(self, run: Run) -> None:
        model = ModelFolder({"speech_tokenizer": SpectralConfig()})
        weights = jax.device_get(jax.jit(model.init_params)(jax.random.key(0)))
        text = TextTokenizer.train(VOCABULARY, 400)
        replace(model, params=weights, text=text).save(run.output(self.name))


@dataclass(frozen=True, kw_only=True)
class LinkedLatents(Stage):
    utterances: int = SHARD
    output = "data"

    def run(self, run: Run) -> None:
        folder, rng = run.output(self.name), np.random.default_rng(0)
        with write_data_set(folder) as writer:
            for n, seconds in enumerate(rng.lognormal(np.log(6.5), 0.5, SHARD).clip(3, 30)):
                edges = np.linspace(0, seconds, round(seconds * rng.uniform(2.2, 3)) + 1)
                words = tuple(map(Word, rng.choice(VOCABULARY, len(edges) - 1), edges, edges[1:]))
                label = Label(str(n), str(n // SPEAKER_RUN), int(seconds * SAMPLE_RATE), words)
                latents = rng.normal(size=(frame_count(label.samples), 192))
                writer.add("train", label, latents=encode_latents(latents))
        repeat_shard(folder, self.utterances)


def experiment() -> Experiment:
    unified = UniStreamStage(
        name="unified",
        start="tokenizer",
        model=PRESETS["toy"],
        asr=AsrTask(sources=(Source("latents"),), rows=8, row_length=1024),
        tts=TtsTask(sources=(Source("latents"),), rows=8, row_length=1152),
        training=Training(1),
    )
    return Experiment((RandomTokenizer(name="tokenizer"), LinkedLatents(name="latents"), unified))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--utterances", type=int, default=20_000_000, help="the data set's size")
    parser.add_argument("--batches", type=int, default=300, help="how many to time")
    options = parser.parse_args()
    tokenizer, latents, unified = experiment().stages
    latents = replace(latents, utterances=options.utterances)
    with tempfile.TemporaryDirectory() as workdir:
        run = run_experiment(Experiment((tokenizer, latents)), workdir)
        command = [sys.executable, "-m", "unistream_jax", "train", __file__, "--workdir", workdir]
        cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{workdir}/.xla"}
        started, log = time.perf_counter(), run.folder("unified") / "metrics.jsonl"
        with subprocess.Popen(
            [*command, f"latents.utterances={options.utterances}"], env=cold
        ) as job:
            while job.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.1)
            seconds = time.perf_counter() - started
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"the first step is done after {seconds:.1f} s; peak memory {memory:.2f} GB")

        run = Run(Experiment((tokenizer, latents, unified)), run.workdir)
        stream = unified.feed(run, unified.starting_point(run)).training
        started, busy = time.perf_counter(), time.process_time()
        batches = (stream[n] for n in range(options.batches))
        tokens = sum(int((rows.segments > 0).sum()) for batch in batches for rows in batch.values())
        seconds, busy = time.perf_counter() - started, time.process_time() - busy
        padding = 1 - tokens / options.batches / 8 / (1024 + 1152)
        print(
            f"{tokens / seconds:,.0f} tokens/s, "
            f"{tokens / busy:,.0f} tokens per CPU second; {padding:.1%} padding"
        )


if __name__ == "__main__":
    main()
