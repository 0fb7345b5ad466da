"""Streaming inference of the token-to-mel network, for a batch of slots."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from unistream_jax.audio.mel import MEL_BINS, TOKEN_VALUES, TYPICAL_LOG_MEL
from unistream_jax.flashtts.token_to_mel import BLOCK_TOKENS, Conditions, TokenToMel
from unistream_jax.losses.mean_flow import sample
from unistream_jax.serving.pool import in_slots, where_active


class MelState(NamedTuple):
    """The state of each sampling step. A step runs one block behind the one before."""

    streams: PyTree
    tokens: Int[Array, "*slots steps 1 block"]
    present: Bool[Array, "*slots steps 1 block"]


def block_noise(seed: UInt32[Array, ""], block: Int[Array, ""]) -> Float[Array, "block values"]:
    key = jax.random.fold_in(jax.random.key(~seed), block)
    return jax.random.normal(key, (BLOCK_TOKENS, TOKEN_VALUES))


class TokenBlock(NamedTuple):
    """A stream's next block of tokens. In a batch, each field has a leading slot axis."""

    tokens: Int[Any, "*slots block"]
    present: Bool[Any, "*slots block"]
    speaker: Float[Any, "*slots speaker"]
    seed: UInt32[Any, "*slots"]
    number: Int[Any, "*slots"]  # Block 0 starts its slot afresh.
    active: Bool[Any, "*slots"]


@dataclass(frozen=True)
class MelStep:
    """The jitted sampler of the token-to-mel network."""

    network: TokenToMel
    steps: int

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def idle(self, params: PyTree, slots: int) -> MelState:
        tokens, t = jnp.zeros((1, BLOCK_TOKENS), jnp.int32), jnp.ones((1, 1, 1))
        speaker = jnp.zeros((1, self.network.config.speaker_features))
        z = jnp.zeros((1, BLOCK_TOKENS, TOKEN_VALUES))
        given = Conditions(tokens, tokens > 0, speaker)
        streams = jax.eval_shape(self.network.guided, params, {}, z, t, t, given)[1]
        return jax.tree.map(
            lambda x: jnp.zeros((slots, self.steps, *x.shape), x.dtype),
            MelState(streams, given.tokens, given.present),
        )

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def __call__(
        self, params: PyTree, state: MelState, blocks: TokenBlock, noise: Float[Array, ""]
    ) -> tuple[MelState, Float[Array, "slots block values"]]:
        """Takes a block for each slot, and returns the frames of the one `steps` before it."""
        new, mel = jax.vmap(self._one, (None, 0, 0, None))(params, state, blocks, noise)
        return where_active(blocks.active, new, state), mel

    def _one(
        self, params: PyTree, state: MelState, block: TokenBlock, noise: Float[Array, ""]
    ) -> tuple[MelState, Float[Array, "block values"]]:
        def evaluate(z: Array, r: Array, t: Array, own: MelState) -> tuple[Array, Array, MelState]:
            r, t = r.reshape(1, 1, 1), t.reshape(1, 1, 1)
            conditions = Conditions(own.tokens, own.present, block.speaker[None])
            (z, u, _), streams = self.network.guided(params, own.streams, z, r, t, conditions)
            return z, u, own._replace(streams=streams)

        state = jax.tree.map(lambda x: jnp.where(block.number > 0, x, jnp.zeros_like(x)), state)
        state = state._replace(
            tokens=jnp.concatenate([block.tokens[None, None], state.tokens[:-1]]),
            present=jnp.concatenate([block.present[None, None], state.present[:-1]]),
        )
        start = noise * block_noise(block.seed, block.number)[None]
        mel, state = sample(evaluate, start, self.steps, state)
        return state, mel[0] + TYPICAL_LOG_MEL


@dataclass
class MelStream:
    """The host's record of one stream."""

    speaker: Float[np.ndarray, " speaker"]
    seed: np.uint32
    blocks: int = 0
    pending: int = 0  # Tokens whose frames have not come out yet.

    def block(self, tokens: Sequence[int]) -> TokenBlock:
        padded = np.array([*tokens, *[0] * (BLOCK_TOKENS - len(tokens))], np.int32)
        present = np.arange(BLOCK_TOKENS) < len(tokens)
        return TokenBlock(padded, present, self.speaker, self.seed, np.int32(self.blocks), np.True_)


class MelBatch:
    """Decodes streams together, with the offline result. A stream must keep its slot."""

    def __init__(self, step: MelStep, params: PyTree, slots: int, noise: float) -> None:
        self._step, self._params, self._slots = step, params, slots
        self._state, self._noise = step.idle(params, slots), np.float32(noise)

    def feed(
        self, given: Mapping[int, tuple[MelStream, Sequence[int]]]
    ) -> dict[int, Float[np.ndarray, "frames bins"]]:
        """Takes a block by slot. Only a stream's last may be short; empty ones flush the rest."""
        blocks = {slot: stream.block(tokens) for slot, (stream, tokens) in given.items()}
        batch = in_slots(blocks, self._slots)
        self._state, output = self._step(self._params, self._state, batch, self._noise)
        mel, frames = np.asarray(output), {}
        for slot, (stream, tokens) in given.items():
            stream.blocks, stream.pending = stream.blocks + 1, stream.pending + len(tokens)
            ready = mel[slot, : stream.pending if stream.blocks > self._step.steps else 0]
            stream.pending -= len(ready)
            frames[slot] = ready.reshape(-1, MEL_BINS)
        return frames
