"""The compiled step of streaming ASR: encode a block of audio, then write its words."""

import functools
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from unistream_jax.audio.timebase import FRAME_SAMPLES
from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.sequence import Kind
from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.layers.served import times_rows
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.models.speech_tokenizers.interface import SpeechTokenizer
from unistream_jax.models.unistream.model import UniStream
from unistream_jax.streaming.slots import where_active

_BLOCK_MARKERS = 3  # One before the block, and one at each of its ends.


class ListenState(NamedTuple):
    cache: KVCache
    encoder: PyTree


class AudioBlock(NamedTuple):
    """`samples` fill the positions whose kind is SPEECH; `counts` positions are in use."""

    samples: Float[Any, "slots samples"]
    tokens: Int[Any, "slots width"]
    kinds: Int[Any, "slots width"]
    counts: Int[Any, " slots"]
    terminators: Int[Any, " slots"]

    @classmethod
    def empty(cls, slots: int, frames: int) -> "AudioBlock":
        """A slot with a count of 0 is idle, and its state stays as it is."""
        tokens, kinds = np.zeros((2, slots, frames + _BLOCK_MARKERS), np.int32)
        samples = np.zeros((slots, frames * FRAME_SAMPLES), np.float32)
        return cls(samples, tokens, kinds, *np.zeros((2, slots), np.int32))


class Written(NamedTuple):
    tokens: Int[Array, "slots limit"]
    log_probs: Float[Array, "slots limit"]
    counts: Int[Array, " slots"]
    finished: Bool[Array, " slots"]  # False where the token limit cut the block off.


@dataclass(frozen=True)
class AsrStep:
    """Equal steps share their compiled code."""

    model: UniStream
    tokenizer: SpeechTokenizer
    layout: AsrLayout
    text_tokens: int

    @property
    def cache_size(self) -> int:
        return 1 + self.layout.window + self.layout.frames_due(0) + _BLOCK_MARKERS

    @property
    def first_cache_size(self) -> int:
        first_step = self.layout.frames_due(0) + _BLOCK_MARKERS + self.layout.max_block_tokens
        return min(self.cache_size, first_step + 1)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def start(self, params: PyTree, slots: int, size: int) -> ListenState:
        prefix = jnp.ones(slots, jnp.int32)
        cache = empty_cache(self.model.config.backbone, prefix, size, self.model.dtype)
        frame = jnp.zeros((slots, FRAME_SAMPLES))
        encoder = empty_state(self.tokenizer, "encode", params["speech_tokenizer"], frame)
        return ListenState(cache, encoder)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def __call__(
        self, params: PyTree, state: ListenState, block: AudioBlock
    ) -> tuple[ListenState, Written]:
        latents, encoder = apply_streaming(
            self.tokenizer, "encode", params["speech_tokenizer"], state.encoder, block.samples
        )
        frame = jnp.maximum(jnp.cumsum(block.kinds == Kind.SPEECH, axis=1) - 1, 0)
        acoustic, semantic = (jnp.take_along_axis(x, frame[..., None], axis=1) for x in latents)
        model = self.model.with_params(params["unistream"])
        inputs = model.embed(block.tokens, block.kinds, acoustic, semantic)
        hidden, cache = model.read(inputs, block.counts, state.cache, self.layout.window)
        cache, written = self._write(params, hidden, cache, block)
        return ListenState(cache, where_active(block.counts > 0, encoder, state.encoder)), written

    def _write(
        self,
        params: PyTree,
        hidden: Float[Array, "slots width"],
        cache: KVCache,
        block: AudioBlock,
    ) -> tuple[KVCache, Written]:
        """Greedy decoding. The terminator is left for the next block to read."""
        limit, config = self.layout.max_block_tokens, self.model.config
        terminators = block.terminators
        ids = jnp.arange(config.vocabulary)
        is_text = (ids < self.text_tokens) & ~jnp.isin(ids, jnp.array(astuple(config.markers)))
        allowed = is_text | (ids == terminators[:, None])

        def choose(written: Written, hidden: Array, index: Array | int) -> Written:
            logits = times_rows(hidden, **params["text_head"])
            log_probs = jnp.where(allowed, jax.nn.log_softmax(logits), -jnp.inf)
            token = jnp.argmax(log_probs, axis=-1)
            return written._replace(
                tokens=written.tokens.at[:, index].set(token, mode="drop"),
                log_probs=written.log_probs.at[:, index].set(log_probs.max(-1), mode="drop"),
                finished=written.finished | (token == terminators),
            )

        def advance(carry: tuple[Array, KVCache, Written]) -> tuple[Array, KVCache, Written]:
            index, cache, written = carry
            model = self.model.with_params(params["unistream"])
            active = (~written.finished).astype(jnp.int32)
            inputs = model.embed_tokens(written.tokens[:, index, None])
            hidden, cache = model.read(inputs, active, cache, self.layout.window)
            written = written._replace(counts=written.counts + active)
            return index + 1, cache, choose(written, hidden, index + 1)

        table = jnp.zeros((len(hidden), limit), jnp.int32)
        empty = Written(table, table.astype(jnp.float32), table[:, 0], block.counts == 0)
        _, cache, written = jax.lax.while_loop(
            lambda carry: (carry[0] < limit) & ~carry[2].finished.all(),
            advance,
            (jnp.int32(0), cache, choose(empty, hidden, 0)),
        )
        return cache, written
