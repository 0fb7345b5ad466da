"""Turns a stream of log-mel frames into audio, with no seam between chunks."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from unistream_jax.audio import phase
from unistream_jax.audio.mel import HOP, MEL_BINS
from unistream_jax.audio.timebase import Samples
from unistream_jax.compilation import compilation_cache
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.speech.vocoder import Vocoder

LogMel = Float[np.ndarray, "frames bins"]
_reconstruct = jax.jit(phase.reconstruct, static_argnames="rounds")


@functools.partial(jax.jit, static_argnums=0)
def _silent_vocoder(vocoder: Vocoder, params: PyTree) -> PyTree:
    return empty_state(vocoder, "__call__", params, np.zeros((1, 1, MEL_BINS), np.float32))


@functools.partial(jax.jit, static_argnums=0)
def _vocode(
    vocoder: Vocoder, params: PyTree, state: PyTree, log_mel: Array
) -> tuple[PyTree, Array]:
    return apply_streaming(vocoder, "__call__", params, state, log_mel)[::-1]


class MelPlayer:
    """Takes centred frames in pieces of any length, and vocodes `size` of them at a time."""

    def __init__(
        self,
        step: Callable[[PyTree, LogMel], tuple[PyTree, Array]],
        state: PyTree,
        size: int,
        delay: int,
    ) -> None:
        self._step, self._state, self._size, self._delay = step, state, size, delay
        self._frames = np.zeros((0, MEL_BINS), np.float32)
        self._to_skip, self._due = delay, 0
        self._chunks = [np.zeros(0, np.float32)]  # It and `_frames` outlast a step that fails.

    @classmethod
    def by_phase(cls, rounds: int, size: int) -> Self:
        """Returns a player that reconstructs the phase. `size` must be a multiple of 10."""
        step = functools.partial(_reconstruct, rounds=rounds)
        return cls(step, phase.silent_state(1), size, phase.DELAY - HOP)

    @classmethod
    @compilation_cache()
    def by_vocoder(cls, vocoder: Vocoder, params: PyTree, size: int) -> Self:
        """Returns a player that runs a trained vocoder."""
        step = functools.partial(_vocode, vocoder, params)
        return cls(step, _silent_vocoder(vocoder, params), size, 0)

    def feed(self, log_mel: LogMel) -> Samples:
        """Takes frames, and returns the audio that is ready."""
        self._due += len(log_mel) * HOP
        return self._play(log_mel)

    def close(self) -> Samples:
        """Returns the remaining audio, so that there are 320 samples for each frame."""
        tail = self._delay // HOP
        tail += -(len(self._frames) + tail) % self._size
        return self._play(np.zeros((tail, MEL_BINS), np.float32))

    @compilation_cache()
    def _play(self, log_mel: LogMel) -> Samples:
        self._frames = np.concatenate([self._frames, log_mel])
        while len(self._frames) >= self._size:
            state, audio = self._step(self._state, self._frames[None, : self._size])
            self._chunks.append(np.asarray(audio)[0])
            self._state, self._frames = state, self._frames[self._size :]
        joined, self._chunks = np.concatenate(self._chunks), self._chunks[:1]
        samples, self._to_skip = (
            joined[self._to_skip :][: self._due],
            max(self._to_skip - len(joined), 0),
        )
        self._due -= len(samples)
        return samples
