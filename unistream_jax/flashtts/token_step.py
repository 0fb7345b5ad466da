"""The language model's jitted step, with speculative decoding from the MTP heads."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from unistream_jax.flashtts.model import MtpHeads, TokenSampling, TrackModel
from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.serving.pool import where_active, with_cache_row, with_slot

_LOSSY_RANK, _LOSSY_TEMPERATURE = 50, 0.7


def without_end(logits: Float[Array, "*batch codes"], may_end: Bool[Array, "*batch"]) -> Array:
    """Forbids the end token, which is the last code, where `may_end` is false."""
    return logits.at[..., -1].set(jnp.where(may_end, logits[..., -1], -jnp.inf))


def token_distribution(
    logits: Float[Array, " codes"], recent: Int[Array, " window"], sampling: TokenSampling
) -> Float[Array, " codes"]:
    """Applies temperature, top-k and top-p. A token in `recent` is drawn again, from all tokens."""
    if sampling.temperature == 0:
        return jax.nn.one_hot(jnp.argmax(logits), len(logits))
    full = jax.nn.softmax(logits / sampling.temperature)
    best, tokens = jax.lax.top_k(full, min(sampling.top_k, len(full)))
    best = jnp.where(jnp.cumsum(best) - best < sampling.top_p, best, 0)
    best, repeats = best / best.sum(), (tokens[:, None] == recent).any(axis=1)
    return (full * jnp.sum(best * repeats)).at[tokens].add(best * ~repeats)


def draw(probs: Float[Array, " codes"], key: PRNGKeyArray) -> Int[Array, ""]:
    return jax.random.categorical(key, jnp.log(probs))


class Drafts(NamedTuple):
    """The draft tokens of one pass. Only the first `valid` of them are in use."""

    tokens: Int[Array, " heads"]
    probs: Float[Array, "heads codes"]  # The distribution that each was drawn from.
    valid: Int[Array, ""]


class Verification(NamedTuple):
    accepted: Int[Array, ""]  # The number of accepted drafts.
    token: Int[Array, ""]  # The backbone's own token, which follows them.


def _leading(accepted: Bool[Array, " heads"], drafts: Drafts) -> Int[Array, ""]:
    return jnp.minimum(jnp.cumprod(accepted.astype(jnp.int32)).sum(), drafts.valid)


def verify_exactly(
    drafts: Drafts, probs: Float[Array, "heads+1 codes"], key: PRNGKeyArray
) -> Verification:
    """Verifies by speculative sampling, so the tokens are distributed exactly as `probs`."""
    coins, last = jax.random.split(key)
    heads = jnp.arange(len(drafts.tokens))
    p, q = probs[heads, drafts.tokens], drafts.probs[heads, drafts.tokens]
    accepted = _leading(jax.random.uniform(coins, heads.shape) * q < p, drafts)
    rejected = jnp.pad(drafts.probs, ((0, 1), (0, 0)))[accepted] * (accepted < drafts.valid)
    residual = jnp.maximum(probs[accepted] - rejected, 0)
    return Verification(accepted, draw(jnp.where(residual.any(), residual, probs[accepted]), last))


def verify_by_rank(
    drafts: Drafts,
    probs: Float[Array, "heads+1 codes"],
    logits: Float[Array, "heads+1 codes"],
    key: PRNGKeyArray,
) -> Verification:
    """Accepts any draft among the backbone's best 50. This is the authors' rule, and is biased."""
    own = jnp.take_along_axis(logits[:-1], drafts.tokens[:, None], axis=1)
    accepted = _leading((logits[:-1] > own).sum(axis=1) < _LOSSY_RANK, drafts)
    redrawn = jax.nn.softmax(logits[accepted] / _LOSSY_TEMPERATURE)
    token = draw(jnp.where(accepted < drafts.valid, redrawn, probs[accepted]), key)
    return Verification(accepted, token)


class Text(NamedTuple):
    """The text of a segment so far. In a batch, each field has a leading slot axis."""

    tokens: Int[Any, "*slots max_text_tokens"]  # They are padded with NO_TEXT.
    known: Int[Any, "*slots"]  # The number of tokens that have arrived.
    ended: Bool[Any, "*slots"]
    language: Int[Any, "*slots"]
    seed: UInt32[Any, "*slots"]
    number: Int[Any, "*slots"]  # The segment's index in its stream.


class Progress(NamedTuple):
    """The speech tokens of a segment so far, and the counts of its speculative decoding."""

    tokens: Int[Any, "*slots capacity"]
    length: Int[Any, "*slots"]  # The number of tokens. The cache holds all but the last.
    stopped: Bool[Any, "*slots"]  # The model has drawn the end.
    passes: Int[Any, "*slots"]
    checked: Int[Any, "*slots heads"]  # Each head's drafts that followed only accepted ones.
    accepted: Int[Any, "*slots heads"]


class TokenState(NamedTuple):
    progress: Progress
    cache: KVCache
    hidden: Float[Array, "slots width"]  # It predicted the last token; drafts come from it.


@dataclass(frozen=True)
class TokenStep:
    """The jitted decoder of a batch of slots. Equal instances share their compiled code."""

    model: TrackModel
    mtp_heads: MtpHeads | None
    heads: int  # How many of them to use.
    sampling: TokenSampling

    @property
    def _capacity(self) -> int:
        layout = self.model.config.layout
        return layout.speech_limit(layout.max_text_tokens) + self.heads + 1

    def no_progress(self, *slots: int) -> Progress:
        zero, each = np.zeros(slots, np.int32), np.zeros((*slots, self.heads), np.int32)
        tokens = np.zeros((*slots, self._capacity), np.int32)
        return Progress(tokens, zero, zero > 0, zero, each, each)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def idle(self, slots: int) -> TokenState:
        backbone, dtype = self.model.config.backbone, self.model.dtype
        cache = empty_cache(backbone, jnp.ones(slots, jnp.int32), self._capacity + 1, dtype)
        return TokenState(self.no_progress(slots), cache, jnp.zeros((slots, backbone.width), dtype))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def begin(
        self,
        params: PyTree,
        state: TokenState,
        slot: Int[Array, ""],
        speaker: Float[Array, " speaker"],
    ) -> TokenState:
        """Starts a segment in `slot`."""
        model, own = self.model.with_params(params["flashtts"]), self.idle(1)
        inputs = model.embed_speaker(speaker[None, None])
        hidden, cache = model.prefill(inputs, jnp.ones(1, jnp.int32), own.cache, self._capacity)
        progress, hidden = with_slot((state.progress, state.hidden), (own.progress, hidden), slot)
        return TokenState(progress, with_cache_row(state.cache, cache, slot), hidden)

    def finished(self, progress: Progress, text: Text) -> Any:
        limit = self.model.config.layout.speech_limit(text.known)
        return progress.stopped | (text.ended & (progress.length >= limit))

    def can_run(self, progress: Progress, text: Text) -> Any:
        """Returns whether a pass has its text. Padding late text would mean that it has ended."""
        needed = progress.length + 1 + self.heads * (progress.length > 0)
        return ~self.finished(progress, text) & (text.ended | (text.known >= needed))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def advance(
        self, params: PyTree, state: TokenState, text: Text, until: Int[Array, " slots"]
    ) -> TokenState:
        """Decodes until each slot has `until` tokens, runs out of text or ends."""

        def active(state: TokenState) -> Bool[Array, " slots"]:
            return (state.progress.length < until) & self.can_run(state.progress, text)

        return jax.lax.while_loop(
            lambda state: active(state).any(),
            lambda state: self._pass(params, state, text, active(state)),
            state,
        )

    def verify(self, drafts: Drafts, probs: Array, logits: Array, key: Array) -> Verification:
        if self.sampling.verification == "exact":
            return verify_exactly(drafts, probs, key)
        return verify_by_rank(drafts, probs, logits, key)

    def _pass(
        self, params: PyTree, state: TokenState, text: Text, active: Bool[Array, " slots"]
    ) -> TokenState:
        """Drafts tokens, runs the backbone over them, and keeps those that it accepts."""
        model, progress = self.model.with_params(params["flashtts"]), state.progress
        positions = progress.length[:, None] + jnp.arange(self.heads + 1)
        may_end = text.ended[:, None] & (positions >= 2 * text.known[:, None])
        keys = jax.vmap(self._keys)(text, progress.length)

        states = state.hidden[:, None][:, :0]
        if self.mtp_heads and self.heads:
            states = self.mtp_heads.with_params(params["draft_heads"])(state.hidden)
        logits = model.speech_logits(states[:, : self.heads])
        logits = without_end(logits, may_end[:, :-1])
        progress, drafts = jax.vmap(self._draft)(progress, logits, keys[:, :-1])

        before = jnp.take_along_axis(progress.tokens, positions - 1, axis=1, mode="clip")
        speech = jnp.where(positions > 0, before, model.config.layout.boundary)
        words = jnp.take_along_axis(text.tokens, positions, axis=1, mode="clip")
        inputs = model.embed_tracks(speech, words, text.language[:, None])
        widths = active * (self.heads + 1)
        hidden, cache = model.backbone.extend(inputs, widths, state.cache, self._capacity)
        logits = without_end(model.speech_logits(hidden), may_end)
        progress, accepted = jax.vmap(self._accept)(progress, text, drafts, logits, keys[:, -1])

        # The rejected drafts' slots are overwritten before any later position can see them.
        cache = cache._replace(length=state.cache.length + active * (accepted + 1))
        new = progress, hidden[jnp.arange(len(hidden)), accepted]
        progress, hidden = where_active(active, new, (state.progress, state.hidden))
        return TokenState(progress, cache, hidden)

    # The methods below handle one slot.

    def _keys(self, text: Text, length: Int[Array, ""]) -> PRNGKeyArray:
        segment = jax.random.fold_in(jax.random.key(text.seed), text.number)
        return jax.random.split(jax.random.fold_in(segment, length), self.heads + 1)

    def _distribution(self, logits: Array, tokens: Array, index: Array) -> Float[Array, " codes"]:
        before = index - 1 - jnp.arange(self.sampling.repeat_window)
        recent = jnp.where(before >= 0, tokens[before], -1)
        return token_distribution(logits, recent, self.sampling)

    def _draft(
        self, progress: Progress, logits: Float[Array, "heads codes"], keys: PRNGKeyArray
    ) -> tuple[Progress, Drafts]:
        """Draws the draft tokens, and writes them after the accepted ones."""
        tokens, probs = progress.tokens, jnp.zeros_like(logits)
        positions = progress.length + jnp.arange(self.heads)
        for k in range(self.heads):
            probs = probs.at[k].set(self._distribution(logits[k], tokens, positions[k]))
            tokens = tokens.at[positions[k]].set(draw(probs[k], keys[k]))
        drafts = Drafts(tokens[positions], probs, self.heads * (progress.length > 0))
        return progress._replace(tokens=tokens), drafts

    def _accept(
        self,
        progress: Progress,
        text: Text,
        drafts: Drafts,
        logits: Float[Array, "heads+1 codes"],
        key: PRNGKeyArray,
    ) -> tuple[Progress, Int[Array, ""]]:
        """Verifies the drafts. Returns the new progress and the number of accepted drafts."""
        count, layout = progress.length, self.model.config.layout
        positions = count + jnp.arange(self.heads + 1)
        probs = jax.vmap(self._distribution, (0, None, 0))(logits, progress.tokens, positions)
        accepted, token = self.verify(drafts, probs, logits, key)
        tokens = progress.tokens.at[count + accepted].set(token)
        kept = (tokens[positions] != layout.boundary) & (positions <= count + accepted)
        added, room = jnp.cumprod(kept).sum(), layout.speech_limit(text.known) - count
        added, stopped = jnp.minimum(added, room), (added <= accepted) & (added < room)
        numbers = jnp.arange(self.heads)
        checked = numbers < jnp.minimum(jnp.minimum(accepted, added) + 1, drafts.valid)
        counts = progress.checked + checked, progress.accepted + (checked & (numbers < accepted))
        return Progress(tokens, count + added, stopped, progress.passes + 1, *counts), accepted
