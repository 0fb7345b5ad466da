"""Speech through a speech tokenizer and back: the best that a model over it can sound."""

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
