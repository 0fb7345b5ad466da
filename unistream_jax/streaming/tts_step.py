"""The compiled steps of streaming TTS: read some text, or make one frame of speech."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, UInt32

from unistream_jax.audio.timebase import FRAME_SAMPLES
from unistream_jax.data.rows import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.data.sequence import Kind
from unistream_jax.data.tts_layouts import TtsLayout
from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.losses import mean_flow
from unistream_jax.models.speech_tokenizers.interface import SpeechTokenizer
from unistream_jax.models.unistream.diffusion import solve, solver_times
from unistream_jax.models.unistream.diffusion_head import DiffusionHead
from unistream_jax.models.unistream.mean_flow_head import MeanFlowHead, linear_velocity
from unistream_jax.models.unistream.model import UniStream

BRANCHES = 3  # Voice and text; text alone; neither. Each has a cache row of its own.
READ_WIDTH = 12  # Longer input takes several calls.


class SpeakState(NamedTuple):
    cache: KVCache
    hidden: Float[Array, "slots branches width"]
    decoder: PyTree
    seeds: UInt32[Array, " slots"]
    frames: Int[Array, " slots"]


class Reading(NamedTuple):
    """Each branch reads its first `counts` positions."""

    tokens: Int[Any, "slots branches read_width"]
    kinds: Int[Any, "slots branches read_width"]
    acoustic: Float[Any, "slots branches read_width acoustic"]
    counts: Int[Any, "slots branches"]


class Frame(NamedTuple):
    audio: Float[Array, "slots frame_samples"]
    stop_logits: Float[Array, "slots 2"]  # (continue, end), from the full branch alone.
    latent: Float[Array, "slots acoustic"]


def starting_noise(seed: UInt32[Any, ""], frame: Int[Any, ""]) -> Float[Array, " acoustic"]:
    return jax.random.normal(jax.random.fold_in(jax.random.key(seed), frame), (ACOUSTIC_DIM,))


@dataclass(frozen=True)
class TtsStep:
    """Equal steps share their compiled code."""

    model: UniStream
    tokenizer: SpeechTokenizer
    layout: TtsLayout
    student: MeanFlowHead | None = None

    @property
    def branches(self) -> int:
        return 1 if self.student else BRANCHES

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def start(
        self,
        params: PyTree,
        prefix: Int[Array, "slots branches"],
        seeds: UInt32[Array, " slots"],
        longest_prefix: int,
    ) -> SpeakState:
        config, slots = self.model.config, len(seeds)
        size = longest_prefix + self.layout.window + READ_WIDTH
        cache = empty_cache(config.backbone, prefix.ravel(), size, self.model.dtype)
        hidden = jnp.zeros((slots, self.branches, config.backbone.width), self.model.dtype)
        latent = jnp.zeros((slots, 1, ACOUSTIC_DIM))
        decoder = empty_state(self.tokenizer, "decode", params["speech_tokenizer"], latent)
        return SpeakState(cache, hidden, decoder, seeds, jnp.zeros(slots, jnp.int32))

    @functools.partial(jax.jit, static_argnums=0)
    def encode_voice(
        self, params: PyTree, chunks: Float[Array, "chunks slots samples"], used: Int[Array, ""]
    ) -> Float[Array, "chunks slots frames acoustic"]:
        """Encodes the first `used` chunks, so that a short prompt costs less than a long one."""
        weights = params["speech_tokenizer"]

        def encode(index: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            result, state = carry
            latents, state = apply_streaming(
                self.tokenizer, "acoustic", weights, state, chunks[index]
            )
            return result.at[index].set(latents), state

        empty = jnp.zeros((*chunks.shape[:2], chunks.shape[2] // FRAME_SAMPLES, ACOUSTIC_DIM))
        start = empty_state(self.tokenizer, "acoustic", weights, chunks[0])
        return jax.lax.fori_loop(0, used, encode, (empty, start))[0]

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def read(self, params: PyTree, state: SpeakState, reading: Reading) -> SpeakState:
        model = self.model.with_params(params["unistream"])
        semantic = jnp.zeros((*reading.tokens.shape, SEMANTIC_DIM))
        inputs = model.embed(reading.tokens, reading.kinds, reading.acoustic, semantic)
        return self._append(model, state, inputs, reading.counts)

    @functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=2)
    def frame(
        self,
        params: PyTree,
        state: SpeakState,
        solver_steps: int,
        branch_weights: Float[Array, " branches"],
        temperature: Float[Array, ""],
    ) -> tuple[SpeakState, Frame]:
        """Guidance, solver, decoder, semantic feedback and the stop decision, in one call."""
        model = self.model.with_params(params["unistream"])
        start = temperature * jax.vmap(starting_noise)(state.seeds, state.frames)
        if self.student:
            scaled = self._flowed(params, state.hidden, start, solver_steps)
        else:
            scaled = self._solved(params, state.hidden, start, solver_steps, branch_weights)
        latent = model.unscale_latents(scaled)[:, None]
        decoded, decoder = apply_streaming(
            self.tokenizer, "decode", params["speech_tokenizer"], state.decoder, latent
        )
        ones = jnp.ones((len(latent), self.branches), jnp.int32)
        kinds = ones[:, :1] * Kind.SPEECH
        feedback = model.embed(ones[:, :1], kinds, latent, decoded.semantic)
        state = self._append(
            model, state, jnp.repeat(feedback[:, None], self.branches, axis=1), ones
        )
        state = state._replace(decoder=decoder, frames=state.frames + 1)
        stop_logits = model.stop_logits(
            state.hidden[:, 0], self.layout.other_ends(model.config.markers)
        )
        return state, Frame(jnp.clip(decoded.audio, -1, 1), stop_logits, latent[:, 0])

    @functools.partial(jax.jit, static_argnums=0)
    def remainder(self, params: PyTree, state: SpeakState) -> Float[Array, "slots delay"]:
        weights = params["speech_tokenizer"]
        return apply_streaming(self.tokenizer, "remainder", weights, state.decoder)[0].clip(-1, 1)

    def _solved(
        self, params: PyTree, hidden: Array, start: Array, steps: int, branch_weights: Array
    ) -> Float[Array, "slots acoustic"]:
        def head() -> DiffusionHead:  # Bound anew inside the solver's loop.
            return self.model.with_params(params["unistream"]).diffusion_head

        def guided(noisy: Array, modulations: list[Array]) -> Float[Array, "slots acoustic"]:
            predictions = head().denoise(noisy[:, None], modulations).astype(jnp.float32)
            return jnp.sum(predictions * branch_weights[:, None], axis=1)

        modulations = head().modulations(hidden, jnp.asarray(solver_times(steps))[:, None, None])
        return solve(guided, start, modulations, steps, head().config.prediction)

    def _flowed(
        self, params: PyTree, hidden: Array, start: Array, steps: int
    ) -> Float[Array, "slots acoustic"]:
        def head() -> MeanFlowHead:
            assert self.student is not None
            return self.student.with_params(params["mean_flow_head"])

        def evaluate(
            z: Array, r: Array, t: Array, modulations: list[Array]
        ) -> tuple[Array, Array, None]:
            return z, linear_velocity(head(), z, t, modulations), None

        r, t = (jnp.asarray(times)[:, None, None] for times in mean_flow.sampling_times(steps))
        modulations = head().interval_modulations(hidden[:, 0], r, t)
        return mean_flow.sample(evaluate, start, steps, modulations)[0]

    def _append(
        self,
        model: UniStream,
        state: SpeakState,
        inputs: Float[Array, "slots branches length width"],
        counts: Int[Array, "slots branches"],
    ) -> SpeakState:
        rows = inputs.reshape(-1, *inputs.shape[2:])
        hidden, cache = model.read(rows, counts.ravel(), state.cache, self.layout.window)
        hidden = jnp.where(counts[..., None] > 0, hidden.reshape(state.hidden.shape), state.hidden)
        return state._replace(cache=cache, hidden=hidden)
