import json
from dataclasses import dataclass

import numpy as np
import pytest

import unistream_jax as us
from tests import toys
from unistream_jax.layers.discriminators import WaveformDiscriminators
from unistream_jax.recipes.corpus_stages import HumCorpusStage
from unistream_jax.recipes.experiment import Experiment, Stage
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.recipes.vocoder_stage import VocoderStage
from unistream_jax.speech.vocoder import VocoderConfig
from unistream_jax.train.config import gan_training
from unistream_jax.unistream.model import Sampling
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder


@dataclass(frozen=True, kw_only=True)
class RandomUniStream(Stage):
    output = "model"

    def run(self, run):
        config = ModelConfig(toys.SPECTRAL, toys.NETWORK, tts=toys.TTS, sampling=Sampling(steps=1))
        params = toys.random_weights(config.init_params)
        ModelFolder(config, params, toys.TEXT).save(run.output(self.name))


@pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")
@pytest.mark.slow
def test_a_vocoder_learns_and_then_plays_for_the_spectral_tokenizer(tmp_path):
    vocoder = VocoderStage(
        model=VocoderConfig(16, (16, 20), (3,), (1,)),
        discriminators=WaveformDiscriminators(width=1, periods=(3,), scales=0, windows=(128,)),
        rows=8,
        crop_frames=8,
        training=gan_training(20, 1e-2),
    )
    stages = HumCorpusStage(utterances=4), RandomUniStream(name="unified"), vocoder
    run_experiment(Experiment((*stages, ExportStage(parts=("vocoder",)))), tmp_path)
    first, last = map(json.loads, (tmp_path / "vocoder/metrics.jsonl").read_text().splitlines())
    assert last["mel"] < first["mel"] and last["discriminators/loss"] < first["discriminators/loss"]

    model = us.load(tmp_path / "export/unistream")
    assert model.config.networks.keys() == {"speech_tokenizer", "unistream", "vocoder"}
    session = model.speak()
    first, *rest = *session.feed("do re"), *session.close()
    assert len(first) == 3200 - 320  # One hop late; phase reconstruction is four late.
    assert len(audio := np.concatenate([first, *rest])) % 3200 == 0 and audio.std() > 0
