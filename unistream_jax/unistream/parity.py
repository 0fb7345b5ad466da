"""Compares an imported model with transformers, module by module and over generated frames."""

import gc
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples, frame_count
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.layers.language_model import LanguageModel
from unistream_jax.serving.arguments import voice_prompt
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.torch_models.reference import Probe, Reference
from unistream_jax.unistream.layouts import Block, Kind, PendingWords, StockLayout, Vocabulary
from unistream_jax.unistream.model import UniStream
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.unistream.tts_step import starting_noise
from unistream_jax.weights.exporting import export_to_transformers
from unistream_jax.weights.foreign_tensors import Naming
from unistream_jax.weights.importing import fetch
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder

TOLERANCE = 1e-3  # A wrong weight gives errors near 1; rounding in a deep model, about 1e-5.
_FRAMES = 8
_TEXT = "The quick brown fox jumps over the lazy dog."


def verify_import(folder: Path, source: str, naming: Naming) -> dict[str, float]:
    """Each part's relative error, in fp32. The two models are never in memory together."""
    model = ModelFolder.open(folder, lazy=True)
    probe, speaks = _probe(model), isinstance(model.config.tts, StockLayout)
    with tempfile.TemporaryDirectory() as scratch:
        theirs = Path(scratch) / "export" if naming == "original" else fetch(source)
        if naming == "original":  # transformers cannot read that layout.
            export_to_transformers(model, theirs)
        reference = Reference(theirs)
        expected = reference.outputs(probe)
        if speaks:
            expected["generated frames"] = _their_speech(reference, model)
    del reference
    gc.collect()
    with jax.default_matmul_precision("highest"):
        found = _outputs(model, probe)
        if speaks:
            found["generated frames"] = _our_speech(model)
    return {
        part: float(np.linalg.norm(found[part] - value) / np.linalg.norm(value))
        for part, value in expected.items()
    }


def _probe(model: ModelFolder) -> Probe:
    network = model.config.unistream or model.config.language_model
    assert network is not None
    rng, frames = np.random.default_rng(0), 3
    sizes = ACOUSTIC_DIM, SEMANTIC_DIM, network.backbone.width
    acoustic, semantic, hidden = (rng.standard_normal((1, frames, n), np.float32) for n in sizes)
    tokens, times = np.array([model.text.encode(_TEXT)]), np.array([[0, 500, 999]])
    return Probe(tokens, _hum()[None, : frames * FRAME_SAMPLES], acoustic, semantic, hidden, times)


def _hum() -> Samples:
    phase = 2 * np.pi * 140 * np.arange(6 * FRAME_SAMPLES) / SAMPLE_RATE
    harmonics = np.arange(1, 12)
    return (np.sin(np.outer(phase, harmonics)) @ (0.05 / harmonics)).astype(np.float32)


def _outputs(model: ModelFolder, probe: Probe) -> dict[str, np.ndarray]:
    params = jax.tree.map(lambda x: jax.device_put(np.asarray(x, np.float32)), model.params)
    return jax.device_get(jax.jit(_modules, static_argnums=0)(model.config, params, probe))


def _modules(config: ModelConfig, params: PyTree, probe: Probe) -> dict[str, jax.Array]:
    tokens, samples, acoustic, semantic, hidden, times = map(jax.numpy.asarray, probe)
    if config.language_model:
        return {
            "logits": LanguageModel(config.language_model).with_params(params["language_model"])(
                tokens
            )
        }
    assert config.unistream and config.speech_tokenizer
    network = UniStream(config.unistream).with_params(params["unistream"])
    tokenizer, weights = config.speech_tokenizer.module(), params["speech_tokenizer"]
    latents, _ = apply_streaming(tokenizer, "encode", weights, {}, samples)
    results = {
        "logits": network(tokens),
        "acoustic encoder": latents.acoustic,
        "semantic encoder": latents.semantic,
        "connectors": network.embed(0 * times, 0 * times + Kind.SPEECH, acoustic, semantic),
    }
    if config.unistream.head:
        results["acoustic decoder"] = apply_streaming(tokenizer, "decode", weights, {}, acoustic)[
            0
        ].audio
        results["diffusion head"] = network.diffusion_head(acoustic, hidden, times)
    return results


def _their_speech(reference: Reference, model: ModelFolder) -> Samples:
    layout, sampling = model.config.tts, model.config.sampling
    assert layout and model.config.unistream
    vocab = Vocabulary(model.config.unistream.special_tokens, model.text)
    voice = voice_prompt((_hum(), SAMPLE_RATE), layout.voice_frames)
    words = [model.text.encode_word(word) for word in _TEXT.split()]
    ends = [1] * len(words)
    sequence = layout.build(vocab, words, ends, 1, frame_count(len(voice)))
    prompt = sequence.tokens[: sequence.kinds.index(Kind.SPEECH)]
    noise = np.stack([starting_noise(np.uint32(0), np.int32(frame)) for frame in range(_FRAMES)])
    padded = np.pad(voice, (0, -len(voice) % FRAME_SAMPLES))
    return reference.speak(prompt, padded, noise, sampling.steps, sampling.text_guidance).clip(
        -1, 1
    )


@dataclass(frozen=True, kw_only=True)
class _NeverStops(StockLayout):
    """A fixed number of frames, whatever the model would decide."""

    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        block = super().take_block(vocab, words, closed)
        return block and replace(block, frames=_FRAMES)


def _our_speech(model: ModelFolder) -> Samples:
    config = model.config
    sampling = replace(config.sampling, voice_guidance=config.sampling.text_guidance, temperature=1)
    endless = replace(model, config=replace(config, tts=_NeverStops(**vars(config.tts))))
    speaker = StreamingModel(endless, precision="float32")
    return speaker.synthesize(_TEXT, (_hum(), SAMPLE_RATE), sampling=sampling)
