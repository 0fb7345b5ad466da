"""Speech through a speech tokenizer and back: the best that a model over it can sound."""

import functools

import jax
import numpy as np
from jaxtyping import Array, PyTree

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.timebase import FRAME_SAMPLES, Samples
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.models.speech_tokenizers.interface import SpeechTokenizer

_CHUNK = 8 * FRAME_SAMPLES


def _round_trip(tokenizer: SpeechTokenizer, samples: Array) -> Array:
    return tokenizer.decode(tokenizer.acoustic(samples)).audio


@functools.partial(jax.jit, static_argnums=0)
def _step(tokenizer: SpeechTokenizer, params: PyTree, state: PyTree, chunk: Array) -> PyTree:
    state = state or empty_state(tokenizer, _round_trip, params, chunk)
    return apply_streaming(tokenizer, _round_trip, params, state, chunk)


def resynthesize(tokenizer: SpeechTokenizer, params: PyTree, samples: Samples) -> Samples:
    """At the loudness that TTS trains on."""
    length = len(samples) + tokenizer.delay
    padded = np.pad(normalize_loudness(samples), (0, tokenizer.delay + -length % _CHUNK))
    state, pieces = None, []
    for chunk in padded.reshape(-1, 1, _CHUNK):
        audio, state = _step(tokenizer, params, state, chunk)
        pieces.append(audio)
    return np.concatenate(pieces, axis=1)[0, tokenizer.delay : length].clip(-1, 1)
