"""Whether this machine's devices compute the right results. Each check gives one figure."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.mel import HOP, mel_magnitudes
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.cyclecodec import presets as codec_presets
from unistream_jax.cyclecodec.networks import WaveformNetworks
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.flashtts import presets as flash_presets
from unistream_jax.flashtts.batches import TrackLayout
from unistream_jax.flashtts.model import MtpHeadsConfig, TrackModelConfig
from unistream_jax.flashtts.session import FlashTts
from unistream_jax.layers.attention import attend, packed_visibility
from unistream_jax.layers.execution import AttentionKernel
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.serving.tts import TtsModel
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.train.config import Training
from unistream_jax.unistream.check import NOISE, stage_two_trainer, streaming_model
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout
from unistream_jax.unistream.model import HeadConfig, Sampling, UniStreamConfig
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.weights.model_folder import ModelConfig, random_model

ROW_LENGTH, TRAINING_STEPS = 128, 30
# Its heads and rows suit the fused kernels, and its sequences are longer than its window.
TOY = ModelConfig(
    SpectralConfig(vae_width=16, fine_width=8, coarse_width=16, phase_rounds=2),
    UniStreamConfig(
        TransformerConfig(2, 128, heads=2, kv_heads=1, hidden=256), HeadConfig(64, 128, layers=1)
    ).for_text_tokens(293),
    AsrLayout(window=16),
    TimeAlignedLayout(voice_frames=4, window=16),
    Sampling(steps=2),
)


def relative_error(found: PyTree, expected: PyTree) -> float:
    """The worst among the arrays, each by its norm. It is NaN if any value is."""

    def error(ours: np.ndarray, theirs: np.ndarray) -> float:
        if np.shape(ours) != np.shape(theirs):
            return np.inf
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))

    return float(np.max(jax.tree.leaves(jax.tree.map(error, found, expected))))


def attention_error(kernel: AttentionKernel, windowed: bool, length: int, head_dim: int) -> float:
    """Of a fused kernel's result and gradients in bf16, against plain attention in fp32."""
    rng, places = np.random.default_rng(0), np.arange(length)
    starts = np.sort(rng.integers(length, size=(2, 4))) * (np.arange(4) > 0)
    segments = (places[:, None] >= starts[:, None]).sum(axis=-1)
    positions, window = jnp.array(places - np.take_along_axis(starts, segments - 1, 1)), length // 8
    ids = jnp.array(segments)
    view = packed_visibility(positions, ids, 9 * ids, window if windowed else length)
    heads = [rng.normal(size=(2, n, length, head_dim)).astype(jnp.bfloat16) for n in (6, 6, 2, 2)]

    def loss(heads: list[jax.Array], kernel: AttentionKernel) -> tuple[jax.Array, jax.Array]:
        queries, others, keys, values = heads
        capped = jnp.where((positions > 9 * segments + window)[:, None, :, None], others, queries)
        result = attend(queries, capped if windowed else None, keys, values, view, kernel)
        return jnp.sin(result.astype(jnp.float32)).sum(), result

    def run(kernel: AttentionKernel, dtype: str) -> PyTree:
        inputs = [x.astype(dtype) for x in heads]
        gradients, result = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)(inputs, kernel)
        return result, gradients[0] + gradients[1], *gradients[2:]

    found = run(kernel, "bfloat16")
    with jax.default_matmul_precision("highest"):
        return relative_error(found, run("xla", "float32"))


def mel_error() -> float:
    """Of mel frames on the device, against NumPy's in float64."""
    samples = NOISE[: 100 * HOP]
    return relative_error(jax.jit(mel_magnitudes)(samples), mel_magnitudes(np.float64(samples)))


@functools.cache
def _toy_training(precision: str, devices: Sequence[jax.Device], steps: int) -> list[PyTree]:
    """Each step's loss and gradient norm, on one batch of a size that all local devices divide."""
    attention = "xla" if precision == "float32" else "auto"
    training = Training(TRAINING_STEPS, 1e-2, precision=precision, attention=attention)  # type: ignore[arg-type]
    rows = max(2, jax.local_device_count())
    trainer, batch = stage_two_trainer(TOY, training, devices, rows, ROW_LENGTH)
    state, history = trainer.init_state(), []
    for _ in range(steps):
        state, metrics = trainer.step(state, batch)
        history.append([float(metrics[name]) for name in ("loss", "gradient_norm")])
    return history


def step_error(precision: str, devices: Sequence[jax.Device]) -> float:
    """Of the first step's loss and gradient norm, against fp32 on one device."""
    found = _toy_training(precision, tuple(devices), TRAINING_STEPS)
    return relative_error(found[0], _toy_training("float32", tuple(devices[:1]), 1)[0])


def remaining_loss(devices: Sequence[jax.Device]) -> float:
    """The last loss over the first, in bf16."""
    history = _toy_training("bfloat16", tuple(devices), TRAINING_STEPS)
    return history[-1][0] / history[0][0]


def asr_error() -> float:
    """0 where audio in pieces gives the words of the whole clip, and there are some."""
    model = _unistream()
    session, whole = model.listen(), model.transcribe(NOISE, SAMPLE_RATE)
    words = [
        word for piece in np.array_split(NOISE, 7) for word in session.feed(piece, SAMPLE_RATE)
    ]
    return float(not whole or words + session.close() != whole)


def tts_error() -> float:
    return _speech_error(_unistream(), (NOISE, SAMPLE_RATE))


def flashtts_error() -> float:
    preset, layout = flash_presets.PRESETS["toy"], TrackLayout(codes=81, speaker_features=4)
    config = ModelConfig(
        flashtts=TrackModelConfig(preset.backbone, layout, vocabulary=280),
        draft_heads=MtpHeadsConfig(2, preset.backbone.width, preset.backbone.hidden),
        token_to_mel=replace(preset.token_to_mel, codes=81, speaker_features=4, distilled=True),
        default_speaker=(1.0, 0.0, 0.0, 0.0),
    )
    return _speech_error(FlashTts(random_model(config)), None)


def codec_error() -> float:
    """Of a clip's codes decoded in bf16, against fp32."""
    config = replace(codec_presets.PRESETS["small"], networks=WaveformNetworks(16, (16, 20), (3,)))
    folder = random_model(ModelConfig(cyclecodec=config))
    narrow, wide = (Codec(folder, dtype=each) for each in (jnp.bfloat16, jnp.float32))
    encoded = narrow.encode((NOISE, SAMPLE_RATE))
    return relative_error(narrow.decode(encoded), wide.decode(encoded))


@functools.cache
def _unistream() -> StreamingModel:
    return streaming_model(TOY)


def _speech_error(model: TtsModel, voice: tuple[np.ndarray, int] | None) -> float:
    """Of the speech for a text in pieces, against that for the whole text."""
    session = model.speak(voice)
    pieces = [*session.feed("one tw"), *session.feed("o three"), *session.close()]
    return relative_error(np.concatenate(pieces), model.synthesize("one two three", voice))
