"""Turns a stream of log-mel frames into audio, with no join between its pieces."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from unistream_jax.audio import phase
from unistream_jax.audio.mel import HOP, MEL_BINS
from unistream_jax.audio.timebase import Samples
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
    """Takes centred frames in pieces of any length, and plays `size` of them at a time."""

    def __init__(
        self,
        step: Callable[[PyTree, LogMel], tuple[PyTree, Array]],
        state: PyTree,
        size: int,
        delay: int,
    ) -> None:
        self._step, self._state, self._size, self._delay = step, state, size, delay
        self._held = np.zeros((0, MEL_BINS), np.float32)
        self._early, self._owed = delay, 0
        self._made = [np.zeros(0, np.float32)]  # It and `_held` outlast a step that fails.

    @classmethod
    def by_phase(cls, rounds: int, size: int) -> Self:
        """`size` must be a multiple of 10."""
        step = functools.partial(_reconstruct, rounds=rounds)
        return cls(step, phase.silent_state(1), size, phase.DELAY - HOP)

    @classmethod
    def by_vocoder(cls, vocoder: Vocoder, params: PyTree, size: int) -> Self:
        step = functools.partial(_vocode, vocoder, params)
        return cls(step, _silent_vocoder(vocoder, params), size, 0)

    def feed(self, log_mel: LogMel) -> Samples:
        self._owed += len(log_mel) * HOP
        return self._play(log_mel)

    def close(self) -> Samples:
        """The rest, so that there are 320 samples for each frame."""
        tail = self._delay // HOP
        tail += -(len(self._held) + tail) % self._size
        return self._play(np.zeros((tail, MEL_BINS), np.float32))

    def _play(self, log_mel: LogMel) -> Samples:
        self._held = np.concatenate([self._held, log_mel])
        while len(self._held) >= self._size:
            state, audio = self._step(self._state, self._held[None, : self._size])
            self._made.append(np.asarray(audio)[0])
            self._state, self._held = state, self._held[self._size :]
        made, self._made = np.concatenate(self._made), self._made[:1]
        samples, self._early = made[self._early :][: self._owed], max(self._early - len(made), 0)
        self._owed -= len(samples)
        return samples
