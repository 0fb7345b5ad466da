"""The speech outputs on which `import --verify` compares a VibeVoice model with transformers."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples, frame_count
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.serving.arguments import voice_prompt
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.torch_models.reference import Reference, SpeechInputs
from unistream_jax.unistream.config import ModelConfig
from unistream_jax.unistream.layouts import Block, Kind, PendingWords, StockLayout, Vocabulary
from unistream_jax.unistream.model import UniStream
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.unistream.tts_step import starting_noise
from unistream_jax.weights.import_export import TEXT, in_fp32
from unistream_jax.weights.model_folder import ModelFolder

_FRAMES = 8


@dataclass(frozen=True, kw_only=True)
class _NeverStops(StockLayout):
    """A layout that generates a fixed number of frames, whatever the model would decide."""

    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        block = super().take_block(vocab, words, closed)
        return block and replace(block, frames=_FRAMES)


def outputs(model: ModelFolder) -> dict[str, np.ndarray]:
    """Returns each speech module's output, and for a TTS model a few generated frames."""
    config = model.config(ModelConfig)
    found = in_fp32(functools.partial(_modules, config), model.params, _inputs(config))
    if isinstance(config.tts, StockLayout):
        guidance = config.sampling.text_guidance
        sampling = replace(config.sampling, voice_guidance=guidance, temperature=1)
        tts = StreamingModel(
            model.with_parts(tts=_NeverStops(**vars(config.tts))), precision="float32"
        )
        found["generated frames"] = tts.synthesize(TEXT, (_hum(), SAMPLE_RATE), sampling=sampling)
    return found


def reference_outputs(reference: Reference, model: ModelFolder) -> dict[str, np.ndarray]:
    """Returns the same as `outputs`, from transformers."""
    config = model.config(ModelConfig)
    found = reference.speech_outputs(_inputs(config))
    if isinstance(layout := config.tts, StockLayout):
        vocab = Vocabulary(config.unistream.special_tokens, model.text)
        voice = voice_prompt((_hum(), SAMPLE_RATE), layout.voice_frames)
        words = [model.text.encode_word(word) for word in TEXT.split()]
        sequence = layout.build(vocab, words, [1] * len(words), 1, frame_count(len(voice)))
        prompt = sequence.tokens[: sequence.kinds.index(Kind.SPEECH)]
        noise = np.stack([starting_noise(np.uint32(0), np.int32(n)) for n in range(_FRAMES)])
        padded = np.pad(voice, (0, -len(voice) % FRAME_SAMPLES))
        settings = config.sampling.steps, config.sampling.text_guidance
        found["generated frames"] = reference.generate(prompt, padded, noise, *settings).clip(-1, 1)
    return found


def _inputs(config: ModelConfig) -> SpeechInputs:
    rng, times = np.random.default_rng(0), np.array([[0, 500, 999]])
    sizes = ACOUSTIC_DIM, SEMANTIC_DIM, config.unistream.backbone.width
    acoustic, semantic, hidden = (rng.standard_normal((*times.shape, n), np.float32) for n in sizes)
    samples = _hum()[None, : times.size * FRAME_SAMPLES]
    return SpeechInputs(samples, acoustic, semantic, hidden, times)


def _hum() -> Samples:
    phase = 2 * np.pi * 140 * np.arange(6 * FRAME_SAMPLES) / SAMPLE_RATE
    harmonics = np.arange(1, 12)
    return (np.sin(np.outer(phase, harmonics)) @ (0.05 / harmonics)).astype(np.float32)


def _modules(config: ModelConfig, params: PyTree, inputs: SpeechInputs) -> dict[str, jax.Array]:
    samples, acoustic, semantic, hidden, times = map(jax.numpy.asarray, inputs)
    network = UniStream(config.unistream).with_params(params["unistream"])
    tokenizer, weights = config.speech_tokenizer.module(), params["speech_tokenizer"]
    latents, _ = apply_streaming(tokenizer, "encode", weights, {}, samples)
    results = {
        "acoustic encoder": latents.acoustic,
        "semantic encoder": latents.semantic,
        "connectors": network.embed(0 * times, 0 * times + Kind.SPEECH, acoustic, semantic),
    }
    if config.unistream.head:
        decoded, _ = apply_streaming(tokenizer, "decode", weights, {}, acoustic)
        results["acoustic decoder"] = decoded.audio
        results["diffusion head"] = network.diffusion_head(acoustic, hidden, times)
    return results
