"""The jitted steps of streaming TTS, which prefill text and generate speech frames."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from unistream_jax.audio.timebase import FRAME_SAMPLES
from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.losses import mean_flow
from unistream_jax.serving.pool import where_active
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM, SpeechTokenizer
from unistream_jax.unistream.diffusion import solve, solver_times
from unistream_jax.unistream.layouts import Interleaved, Kind, TtsLayout
from unistream_jax.unistream.model import DiffusionHead, Sampling, UniStream
from unistream_jax.unistream.student import MeanFlowHead, linear_velocity

PREFILL_WIDTH = 12  # Longer input takes several calls.
MAX_FRAMES = 8  # One call generates at most so many.
_MAX_UNROLLED = 20


class TtsState(NamedTuple):
    """A pool's state. Each slot has a row for each guidance branch."""

    cache: KVCache
    hidden: Float[Array, "rows width"]
    decoder: PyTree


class PrefillBatch(NamedTuple):
    """The input of one prefill call. Each row uses its first `counts` positions."""

    tokens: Int[Any, "rows width"]
    kinds: Int[Any, "rows width"]
    acoustic: Float[Any, "rows width acoustic"]
    counts: Int[Any, " rows"]


def prefill_batches(
    rows: Sequence[Interleaved], width: int, voice: Float[np.ndarray, "frames _"] | None = None
) -> Iterator[PrefillBatch]:
    """Yields the rows' sequences, `width` positions at a time."""
    lengths = np.array([len(sequence) for sequence in rows], np.int32)
    tokens, kinds = np.zeros((2, len(rows), -(-lengths.max() // width) * width), np.int32)
    for row in np.flatnonzero(lengths).tolist():
        tokens[row, : lengths[row]], kinds[row, : lengths[row]] = rows[row].tokens, rows[row].kinds
    acoustic = np.zeros((*tokens.shape, ACOUSTIC_DIM), np.float32)
    if voice is not None:
        acoustic[kinds == Kind.VOICE] = voice
    for start in range(0, tokens.shape[1], width):
        part = np.s_[:, start : start + width]
        yield PrefillBatch(
            tokens[part], kinds[part], acoustic[part], np.clip(lengths - start, 0, width)
        )


class Controls(NamedTuple):
    """What each slot is to generate in one call, and the sampling settings."""

    seeds: UInt32[Any, " slots"]
    first: Int[Any, " slots"]  # The number of the next frame, which keys its noise.
    frames: Int[Any, " slots"]  # How many to generate at most; 0 for an idle slot.
    may_end: Bool[Any, " slots"]
    branch_weights: Float[Any, " branches"]
    temperature: Float[Any, ""]

    @classmethod
    def idle(cls, slots: int, sampling: Sampling, branches: Sequence[int]) -> "Controls":
        first, frames = np.zeros((2, slots), np.int32)
        guidance = (
            np.array(sampling.branch_weights, np.float32)[[*branches]],
            np.float32(sampling.temperature),
        )
        return cls(np.zeros(slots, np.uint32), first, frames, np.zeros(slots, bool), *guidance)


class Frames(NamedTuple):
    """What one call generated. Each slot's first `counts` frames are valid."""

    audio: Float[Array, "slots frames frame_samples"]
    stop_logits: Float[Array, "slots frames 2"]  # (continue, end), from the full branch alone.
    latents: Float[Array, "slots frames acoustic"]
    counts: Int[Array, " slots"]
    ended: Bool[Array, " slots"]


def starting_noise(seed: UInt32[Any, ""], frame: Int[Any, ""]) -> Float[Array, " acoustic"]:
    return jax.random.normal(jax.random.fold_in(jax.random.key(seed), frame), (ACOUSTIC_DIM,))


@dataclass(frozen=True)
class TtsStep:
    """The jitted TTS steps. Equal steps share their compiled code."""

    model: UniStream
    tokenizer: SpeechTokenizer
    layout: TtsLayout
    student: MeanFlowHead | None
    guidance: tuple[int, ...]  # The branches that run, of (voice and text, text alone, neither).

    @property
    def branches(self) -> int:
        return len(self.guidance)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def empty_cache(self, prefix: Int[Any, " rows"], size: int) -> KVCache:
        return empty_cache(self.model.config.backbone, prefix, size, self.model.dtype)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def start(self, params: PyTree, slots: int, longest_prefix: int) -> TtsState:
        rows, size = slots * self.branches, longest_prefix + self.layout.window + PREFILL_WIDTH
        hidden = jnp.zeros((rows, self.model.config.backbone.width), self.model.dtype)
        latent = jnp.zeros((slots, 1, ACOUSTIC_DIM))
        decoder = empty_state(self.tokenizer, "decode", params["speech_tokenizer"], latent)
        return TtsState(self.empty_cache(jnp.zeros(rows, jnp.int32), size), hidden, decoder)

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
    def prefill_prefix(self, params: PyTree, cache: KVCache, batch: PrefillBatch) -> KVCache:
        return self._prefill(params, cache, batch)[1]

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def prefill(self, params: PyTree, state: TtsState, batch: PrefillBatch) -> TtsState:
        hidden, cache = self._prefill(params, state.cache, batch)
        hidden = jnp.where(batch.counts[:, None] > 0, hidden, state.hidden)
        return TtsState(cache, hidden, state.decoder)

    def _prefill(
        self, params: PyTree, cache: KVCache, batch: PrefillBatch
    ) -> tuple[Array, KVCache]:
        model = self.model.with_params(params["unistream"])
        semantic = jnp.zeros((*batch.tokens.shape, SEMANTIC_DIM))
        inputs = model.embed(batch.tokens, batch.kinds, batch.acoustic, semantic)
        return model.prefill(inputs, batch.counts, cache, self.layout.window)

    @functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=2)
    def frames(
        self, params: PyTree, state: TtsState, solver_steps: int, controls: Controls
    ) -> tuple[TtsState, Frames]:
        """Generates frames on the device, until each slot has its count or ends its block."""

        def active(out: Frames) -> Bool[Array, " slots"]:
            return (out.counts < controls.frames) & ~out.ended

        def advance(carry: tuple[Array, TtsState, Frames]) -> tuple[Array, TtsState, Frames]:
            index, state, out = carry
            noise = jax.vmap(starting_noise)(controls.seeds, controls.first + index)
            state, results = self._frame(params, state, solver_steps, controls, noise, active(out))
            ends = active(out) & controls.may_end & (results[1][:, 1] > results[1][:, 0])
            tables = (table.at[:, index].set(x) for table, x in zip(out, results, strict=False))
            return index + 1, state, Frames(*tables, out.counts + active(out), out.ended | ends)  # type: ignore[call-arg]

        none, sizes = jnp.zeros_like(controls.frames), (FRAME_SAMPLES, 2, ACOUSTIC_DIM)
        audio, stop_logits, latents = (jnp.zeros((len(none), MAX_FRAMES, size)) for size in sizes)
        start = jnp.int32(0), state, Frames(audio, stop_logits, latents, none, none > 0)
        return jax.lax.while_loop(lambda carry: active(carry[2]).any(), advance, start)[1:]

    def _frame(
        self,
        params: PyTree,
        state: TtsState,
        steps: int,
        controls: Controls,
        noise: Float[Array, "slots acoustic"],
        active: Bool[Array, " slots"],
    ) -> tuple[TtsState, tuple[Array, Array, Array]]:
        """Samples one latent, decodes it, feeds the frame back, and computes the stop logits."""
        model, start = self.model.with_params(params["unistream"]), controls.temperature * noise
        hidden = state.hidden.reshape(len(active), self.branches, -1)
        if self.student:
            scaled = self._sample_mean_flow(params, hidden, start, steps)
        else:
            scaled = self._sample_diffusion(params, hidden, start, steps, controls.branch_weights)
        latent = model.unscale_latents(scaled)[:, None]
        decoded, decoder = apply_streaming(
            self.tokenizer, "decode", params["speech_tokenizer"], state.decoder, latent
        )
        kinds = jnp.full((len(active), 1), Kind.SPEECH)
        feedback = model.embed(kinds, kinds, latent, decoded.semantic).repeat(self.branches, axis=0)
        counts = active.astype(jnp.int32).repeat(self.branches)
        after, cache = model.prefill(feedback, counts, state.cache, self.layout.window)
        ends = self.layout.other_ends(model.config.special_tokens)
        stop_logits = model.stop_logits(after[:: self.branches], ends)
        after = jnp.where(counts[:, None] > 0, after, state.hidden)
        state = TtsState(cache, after, where_active(active, decoder, state.decoder))
        return state, (jnp.clip(decoded.audio, -1, 1), stop_logits, latent[:, 0])

    @functools.partial(jax.jit, static_argnums=0)
    def remainder(self, params: PyTree, state: TtsState) -> Float[Array, "slots delay"]:
        weights = params["speech_tokenizer"]
        return apply_streaming(self.tokenizer, "remainder", weights, state.decoder)[0].clip(-1, 1)

    def _sample_diffusion(
        self, params: PyTree, hidden: Array, start: Array, steps: int, branch_weights: Array
    ) -> Float[Array, "slots acoustic"]:
        def head() -> DiffusionHead:  # Bound anew inside the solver's loop.
            return self.model.with_params(params["unistream"]).diffusion_head

        def guided(noisy: Array, modulations: list[Array]) -> Float[Array, "slots acoustic"]:
            predictions = head().denoise(noisy[:, None], modulations).astype(jnp.float32)
            return jnp.sum(predictions * branch_weights[:, None], axis=1)

        modulations = head().modulations(hidden, jnp.asarray(solver_times(steps))[:, None, None])
        # XLA records straight code as one CUDA graph, and would launch a loop turn by turn.
        unroll = jax.default_backend() == "gpu" and steps <= _MAX_UNROLLED
        return solve(guided, start, modulations, steps, head().config.prediction, unroll)

    def _sample_mean_flow(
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
