import json
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import unistream_jax as us
from tests import toys
from unistream_jax.layers.discriminators import WaveformDiscriminators
from unistream_jax.recipes.experiment import DryRun

VOCODER = us.VocoderStage(
    model=us.VocoderConfig(16, (16, 20), (3,), (1,)),
    discriminators=WaveformDiscriminators(width=1, periods=(3,), scales=0, windows=(128,)),
    rows=8,
    crop_frames=8,
    training=us.gan_training(20, 1e-2),
)


@dataclass(frozen=True, kw_only=True)
class RandomUniStream(us.Stage):
    output = "model"

    def run(self, run):
        from tests.unistream.toys import NETWORK, TTS

        sampling = us.unistream.Sampling(steps=1)
        parts = vars(us.unistream.ModelConfig(toys.SPECTRAL, NETWORK, tts=TTS, sampling=sampling))
        params = toys.random_weights(us.ModelFolder(parts).init_params)
        us.ModelFolder(parts, params, toys.TEXT).save(run.output(self.name))


def test_a_custom_loss_gets_the_audio_and_every_stage_of_the_decoder():
    run = DryRun(us.Experiment((VOCODER,)))
    learner = VOCODER.learner(run, start := VOCODER.starting_point(run))

    def arrays(batch):
        params, gan = learner.init(jax.random.key(0)), learner.objective
        forward = gan.forward(params, batch, gan.generate(params, batch))
        return forward.outputs, forward.hidden_states, forward.model(forward.outputs["log_mel"])

    assert jax.tree.map(np.shape, jax.eval_shape(arrays, VOCODER.blank_batch(start))) == (
        {"log_mel": (8, 8, 80), "real": (8, 8, 320), "fake": (8, 8, 320)},
        {"decoder": [(8, 8 * 16, 8), (8, 8 * 320, 4)]},
        (8, 8 * 320),
    )


@pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")
@pytest.mark.slow
def test_a_vocoder_learns_and_then_plays_for_the_spectral_tokenizer(tmp_path):
    unistream = pytest.importorskip("unistream_jax.unistream")
    stages = us.HumCorpusStage(utterances=4), RandomUniStream(name="unified"), VOCODER
    us.run_experiment(us.Experiment((*stages, unistream.ExportStage(parts=("vocoder",)))), tmp_path)
    first, last = map(json.loads, (tmp_path / "vocoder/metrics.jsonl").read_text().splitlines())
    assert last["mel"] < first["mel"] and last["discriminators/loss"] < first["discriminators/loss"]

    networks = us.ModelFolder.open(tmp_path / "export/unistream", lazy=True).networks
    model = us.load(tmp_path / "export/unistream")
    assert networks.keys() == {"speech_tokenizer", "unistream", "vocoder"}
    session = model.speak()
    first, *rest = *session.feed("do re"), *session.close()
    assert len(first) == 3200 - 320  # One hop late; phase reconstruction is four late.
    assert len(audio := np.concatenate([first, *rest])) % 3200 == 0 and audio.std() > 0
