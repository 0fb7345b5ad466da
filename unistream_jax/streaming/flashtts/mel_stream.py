"""A stream of speech tokens in, log-mel frames out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from unistream_jax.audio.mel import MEL_BINS, TYPICAL_LOG_MEL
from unistream_jax.data.speech_tokens import TOKEN_VALUES
from unistream_jax.losses.mean_flow import sample
from unistream_jax.models.flashtts.token_to_mel import BLOCK_TOKENS, Conditions, TokenToMel


class MelState(NamedTuple):
    """An entry for each evaluation, which runs one block behind the one before."""

    streams: PyTree
    tokens: Int[Array, "steps batch block"]
    present: Bool[Array, "steps batch block"]


def block_noise(seed: UInt32[Array, ""], block: Int[Array, ""]) -> Float[Array, "block values"]:
    key = jax.random.fold_in(jax.random.key(~seed), block)
    return jax.random.normal(key, (BLOCK_TOKENS, TOKEN_VALUES))


@dataclass(frozen=True)
class MelStep:
    network: TokenToMel
    steps: int

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, params: PyTree) -> MelState:
        tokens, t = jnp.zeros((self.steps, 1, BLOCK_TOKENS), jnp.int32), jnp.ones((1, 1, 1))
        speaker = jnp.zeros((1, self.network.config.speaker_features))
        z = jnp.zeros((1, BLOCK_TOKENS, TOKEN_VALUES))
        given = Conditions(tokens[0], tokens[0] > 0, speaker)
        shapes = jax.eval_shape(self.network.guided, params, {}, z, t, t, given)[2]
        streams = jax.tree.map(lambda x: jnp.zeros((self.steps, *x.shape), x.dtype), shapes)
        return MelState(streams, tokens, tokens > 0)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def block(
        self,
        params: PyTree,
        state: MelState,
        given: Conditions,
        seed: UInt32[Array, ""],
        number: Int[Array, ""],
        noise: Float[Array, ""],
    ) -> tuple[MelState, Float[Array, "block values"]]:
        """Takes block `number`, and gives the frames of the one `steps` before it."""

        def evaluate(z: Array, r: Array, t: Array, own: MelState) -> tuple[Array, Array, MelState]:
            r, t = r.reshape(1, 1, 1), t.reshape(1, 1, 1)
            conditions = Conditions(own.tokens, own.present, given.speaker)
            z, u, streams = self.network.guided(params, own.streams, z, r, t, conditions)
            return z, u, own._replace(streams=streams)

        state = state._replace(
            tokens=jnp.concatenate([given.tokens[None], state.tokens[:-1]]),
            present=jnp.concatenate([given.present[None], state.present[:-1]]),
        )
        mel, state = sample(evaluate, noise * block_noise(seed, number)[None], self.steps, state)
        return state, mel[0] + TYPICAL_LOG_MEL


class MelStream:
    """The frames equal those of the whole utterance at once."""

    def __init__(
        self,
        step: MelStep,
        params: PyTree,
        speaker: Float[np.ndarray, " speaker"],
        seed: int,
        noise: float,
    ) -> None:
        self._step, self._params, self._speaker = step, params, speaker[None]
        self._seed, self._noise = np.uint32(seed % 2**32), np.float32(noise)
        self._state, self._blocks, self._owed = step.start(params), 0, 0

    @property
    def owes_frames(self) -> bool:
        return self._owed > 0

    def feed(self, tokens: Sequence[int]) -> Float[np.ndarray, "frames bins"]:
        """Takes a block. Only the last may be short; empty ones then bring out the rest."""
        padded = np.array([[*tokens, *[0] * (BLOCK_TOKENS - len(tokens))]], np.int32)
        given = Conditions(padded, np.arange(BLOCK_TOKENS)[None] < len(tokens), self._speaker)  # type: ignore[arg-type]
        self._state, mel = self._step.block(
            self._params, self._state, given, self._seed, self._blocks, self._noise
        )
        self._blocks, self._owed = self._blocks + 1, self._owed + len(tokens)
        if self._blocks <= self._step.steps:
            return np.zeros((0, MEL_BINS), np.float32)
        ready = np.asarray(mel)[: self._owed]
        self._owed -= len(ready)
        return ready.reshape(-1, MEL_BINS)
