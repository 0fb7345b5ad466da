"""A speech tokenizer from outside the package, through public names alone."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import unistream_jax as us
from unistream_jax import unistream


class FrameTokenizer(us.SpeechTokenizer):
    """Plain Flax layers. The semantic feature also sees the frame before, so it has a state."""

    semantic_width: int

    def setup(self):
        self.encoder, self.semantic = nn.Dense(64), nn.Dense(self.semantic_width)
        self.decoder = nn.Dense(3200)

    def encode(self, samples):
        acoustic = self.encoder(samples.reshape(len(samples), -1, 3200))
        past = self.get_variable("stream", "past", jnp.zeros_like(acoustic[:, :1]))
        self.put_variable("stream", "past", acoustic[:, -1:])
        before = jnp.concatenate([past, acoustic[:, :-1]], axis=1)
        return us.Latents(acoustic, self.semantic(acoustic + before))

    def decode(self, acoustic):
        audio = jnp.tanh(self.decoder(acoustic)).reshape(len(acoustic), -1)
        return us.Decoded(audio, self.encode(audio).semantic)


@us.register_part("test_frames")
@dataclass(frozen=True)
class FrameConfig:
    latent_noise: float = 0.01
    semantic_width: int = 128

    def module(self):
        return FrameTokenizer(self.semantic_width)

    def init_params(self, key):
        return self.module().init_params(key)


def with_tokenizer(*later, **settings):
    tokenizer = unistream.CustomTokenizerStage(**{"model": FrameConfig()} | settings)
    return us.Experiment((us.HumCorpusStage(utterances=16), tokenizer, *later))


def experiment():
    return with_tokenizer(unistream.LatentsStage(name="latents", normalize_loudness=False))


@pytest.mark.slow
def test_it_encodes_trains_exports_loads_transcribes_and_speaks(tmp_path):
    task = {"sources": (unistream.Source("latents"),), "rows": 8, "row_length": 64}
    layout = unistream.TimeAlignedLayout(voice_frames=4, window=20, max_block_frames=10)
    stage = unistream.UniStreamStage(
        name="unified",
        start="tokenizer",
        model=unistream.PRESETS["toy"],
        asr=unistream.AsrTask(**task, layout=unistream.AsrLayout(window=20)),
        tts=unistream.TtsTask(**task, layout=layout),
        sampling=unistream.Sampling(steps=1),
        training=us.Training(40, 6e-3),
        validation_batches=0,
    )
    latents = unistream.LatentsStage(name="latents", normalize_loudness=False)
    run = us.run_experiment(with_tokenizer(latents, stage, unistream.ExportStage()), tmp_path)

    model = unistream.load(tmp_path / "export/unistream")
    assert model.config.speech_tokenizer == FrameConfig()
    clips = us.DataSet(run.output("corpus"))["train"]
    index = max(range(len(clips)), key=lambda n: clips.labels[n].samples)
    clip = clips.audio(index)
    weights = us.ModelFolder.open(tmp_path / "export/unistream").params["speech_tokenizer"]
    padded = np.pad(clip, (0, -len(clip) % 3200))[None]
    offline, _ = FrameTokenizer(128).apply(
        {"params": weights}, padded, method="encode", mutable=True
    )
    stored = np.frombuffer(us.DataSet(run.output("latents"))["train"].read("latents", index), "<f2")
    assert (
        padded.size > 8 * 3200
    )  # So its state crosses from one of the encoder's chunks to the next.
    np.testing.assert_allclose(stored, np.concatenate(offline, axis=-1).ravel(), atol=1e-3)

    words = [word.text for word in model.transcribe(clip, 24000)]
    assert words and set(words) <= {"do", "re", "mi", "fa"}
    audio = model.synthesize("do re", (clip, 24000))
    assert len(audio) >= 3200 and len(audio) % 3200 == 0 and 0 < np.abs(audio).max() <= 1
    assert model.resynthesize(clip, 24000).shape == clip.shape


def test_the_command_line_takes_an_experiment_file_that_defines_a_tokenizer(unistream, tmp_path):
    result = unistream("train", __file__, "--workdir", tmp_path, "tokenizer.model.latent_noise=0.5")
    assert result.returncode == 0, result.stderr.decode()
    stored = us.ModelFolder.open(tmp_path / "tokenizer/model")
    assert stored.parts == {"speech_tokenizer": FrameConfig(latent_noise=0.5)}
    assert len(us.DataSet(tmp_path / "latents/data")["train"]) > 0


def test_given_weights_are_checked_and_stored(tmp_path):
    params = jax.device_get(FrameConfig().init_params(jax.random.key(7)))
    tensors = flatten_dict(params, sep="/")
    (folder := tmp_path / "weights").mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    run = us.run_experiment(with_tokenizer(weights=str(folder)), tmp_path / "work")
    stored = us.ModelFolder.open(run.output("tokenizer"))
    np.testing.assert_equal(stored.params, {"speech_tokenizer": params})
    assert stored.text.vocabulary == {"do", "re", "mi", "fa"}

    del tensors["decoder/bias"]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(us.UserError, match="decoder/bias is missing"):
        us.run_experiment(run.experiment, run.workdir)


def test_a_tokenizer_that_cannot_work_is_refused_before_any_stage_runs(tmp_path):
    class Unregistered(FrameConfig):
        pass

    wrong = {"register_part": Unregistered(), "must encode to": FrameConfig(semantic_width=32)}
    for message, config in wrong.items():
        with pytest.raises(us.UserError, match=message):
            us.run_experiment(with_tokenizer(model=config), tmp_path)
    latents = unistream.LatentsStage(name="latents", normalize_loudness=False)
    latents = replace(latents, augmentation=us.Augmentation(tempo=0.1))
    with pytest.raises(us.UserError, match="only gain_db works on waveforms"):
        us.run_experiment(with_tokenizer(latents), tmp_path)
    assert not (tmp_path / "corpus/data").exists()
