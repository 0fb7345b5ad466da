"""The interface of a speech tokenizer, and resynthesis through one."""

from typing import NamedTuple, Protocol

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.timebase import FRAME_SAMPLES, Samples
from unistream_jax.layers.causal_conv import apply_streaming, empty_state

ACOUSTIC_DIM, SEMANTIC_DIM = 64, 128
_CHUNK = 8 * FRAME_SAMPLES


class Latents(NamedTuple):
    """What a speech tokenizer makes of audio: one frame for each 3,200 samples at 24 kHz.

    Attributes:
        acoustic: The posterior mean, with 64 values a frame. TTS generates these.
        semantic: A feature with 128 values a frame, which the transformer also reads.
    """

    acoustic: Float[Array, "batch frames acoustic"]
    semantic: Float[Array, "batch frames semantic"]


class Decoded(NamedTuple):
    """What a speech tokenizer makes of acoustic latents.

    Attributes:
        audio: The waveform at 24 kHz, with 3,200 samples a frame.
        semantic: The semantic feature of that audio, which TTS feeds back to the transformer.
    """

    audio: Float[Array, "batch samples"]
    semantic: Float[Array, "batch frames semantic"]


class SpeechTokenizer(nn.Module):
    """The base of a speech tokenizer: a causal encoder and decoder at 7.5 frames/s.

    A subclass implements `encode` and `decode`. Both get a stream piece by piece, so a layer that
    looks back keeps its past in the Flax collection `stream`, with the batch axis first and zeros
    at the start, as `layers.causal_conv.WithPast` does. `apply_streaming` there runs the methods.
    Encoding must not use the submodule named `decoder`, whose weights it may not be given.
    """

    @property
    def delay(self) -> int:
        """The number of samples by which decoded audio lags. `remainder` gives them at the end."""
        return 0

    def encode(self, samples: Float[Array, "batch samples"]) -> Latents:
        """Encodes 24 kHz audio that covers whole frames."""
        raise NotImplementedError

    def acoustic(self, samples: Float[Array, "batch samples"]) -> Float[Array, "batch frames _"]:
        """Returns the acoustic half of `encode`."""
        return self.encode(samples).acoustic

    def decode(self, acoustic: Float[Array, "batch frames acoustic"]) -> Decoded:
        """Decodes acoustic latents."""
        raise NotImplementedError

    def remainder(self) -> Float[Array, "batch delay"]:
        """Returns the last samples of a stream. Only a tokenizer with a `delay` needs it."""
        raise NotImplementedError

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights for all that `encode` and `decode` use."""
        return self.init(key, np.zeros((1, FRAME_SAMPLES), "f"), method=_round_trip)["params"]


class SpeechTokenizerConfig(Protocol):
    """A speech tokenizer's settings: any frozen dataclass with these members and `register_part`.

    Two attributes are optional. `decoder = False` marks a tokenizer that serves ASR alone.
    `on_mel = True` marks one that works on log-mel frames as `SpectralTokenizer` does, with its
    method `encode_mel` and its field `vocoder_config`.
    """

    @property
    def latent_noise(self) -> float:
        """Training samples `mean + s * eps`, with `s ~ N(0, latent_noise^2)` for each utterance."""

    def module(self) -> SpeechTokenizer:
        """Returns the network, unbound."""

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights, usually `self.module().init_params(key)`."""


def _round_trip(tokenizer: SpeechTokenizer, samples: Array) -> Array:
    return tokenizer.decode(tokenizer.acoustic(samples)).audio


_start, _step = (jax.jit(f, static_argnums=(0, 1)) for f in (empty_state, apply_streaming))


def resynthesize(tokenizer: SpeechTokenizer, params: PyTree, samples: Samples) -> Samples:
    """Encodes and decodes a clip, at the loudness that TTS trains on."""
    length = len(samples) + tokenizer.delay
    padded = np.pad(normalize_loudness(samples), (0, tokenizer.delay + -length % _CHUNK))
    chunks, pieces = padded.reshape(-1, 1, _CHUNK), []
    state = _start(tokenizer, _round_trip, params, chunks[0])
    for chunk in chunks:
        audio, state = _step(tokenizer, _round_trip, params, state, chunk)
        pieces.append(audio)
    return np.concatenate(pieces, axis=1)[0, tokenizer.delay : length].clip(-1, 1)
