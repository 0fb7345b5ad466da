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


class Latents(NamedTuple):
    acoustic: Float[Array, "batch frames acoustic"]  # The posterior's mean.
    semantic: Float[Array, "batch frames semantic"]


class Decoded(NamedTuple):
    audio: Float[Array, "batch samples"]
    semantic: Float[Array, "batch frames semantic"]  # Of that audio, to feed back.


class SpeechTokenizer(nn.Module):
    """Causal, at 7.5 frames/s. Run its methods with `layers.causal_conv.apply_streaming`."""

    @property
    def latent_noise(self) -> float:
        """A sampled latent is `mean + s * eps`, with `s ~ N(0, latent_noise^2)` per utterance."""
        raise NotImplementedError

    @property
    def delay(self) -> int:
        """Decoded audio comes this many samples late; `remainder` gives them at the end."""
        raise NotImplementedError

    def encode(self, samples: Float[Array, "batch samples"]) -> Latents:
        """`samples` must cover whole frames."""
        raise NotImplementedError

    def acoustic(self, samples: Float[Array, "batch samples"]) -> Float[Array, "batch frames _"]:
        """The acoustic half of `encode`."""
        raise NotImplementedError

    def decode(self, acoustic: Float[Array, "batch frames acoustic"]) -> Decoded:
        raise NotImplementedError

    def remainder(self) -> Float[Array, "batch delay"]:
        raise NotImplementedError


_CHUNK = 8 * FRAME_SAMPLES


def _round_trip(tokenizer: SpeechTokenizer, samples: Array) -> Array:
    return tokenizer.decode(tokenizer.acoustic(samples)).audio


_start, _step = (jax.jit(f, static_argnums=(0, 1)) for f in (empty_state, apply_streaming))


def resynthesize(tokenizer: SpeechTokenizer, params: PyTree, samples: Samples) -> Samples:
    """At the loudness that TTS trains on."""
    length = len(samples) + tokenizer.delay
    padded = np.pad(normalize_loudness(samples), (0, tokenizer.delay + -length % _CHUNK))
    chunks, pieces = padded.reshape(-1, 1, _CHUNK), []
    state = _start(tokenizer, _round_trip, params, chunks[0])
    for chunk in chunks:
        audio, state = _step(tokenizer, _round_trip, params, state, chunk)
        pieces.append(audio)
    return np.concatenate(pieces, axis=1)[0, tokenizer.delay : length].clip(-1, 1)


class SpeechTokenizerConfig(Protocol):
    """A speech tokenizer's settings: a frozen dataclass, registered with `register_part`."""

    @property
    def latent_noise(self) -> float: ...

    def module(self) -> SpeechTokenizer: ...

    def init_params(self, key: PRNGKeyArray) -> PyTree: ...
