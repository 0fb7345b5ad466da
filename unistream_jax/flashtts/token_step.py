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
from unistream_jax.serving.slots import where_active, with_cache_row, with_slot

_LOSSY_RANK, _LOSSY_TEMPERATURE = 50, 0.7


def without_end(logits: Float[Array, "*batch codes"], may_end: Bool[Array, "*batch"]) -> Array:
    """The end is the last code."""
    return logits.at[..., -1].set(jnp.where(may_end, logits[..., -1], -jnp.inf))


def token_distribution(
    logits: Float[Array, " codes"], recent: Int[Array, " window"], sampling: TokenSampling
) -> Float[Array, " codes"]:
    """After temperature, top-k, top-p and the second draw for a token in `recent`."""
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
    """Only the first `made` are in play."""

    tokens: Int[Array, " heads"]
    probs: Float[Array, "heads codes"]  # What each was drawn from.
    made: Int[Array, ""]


class Verification(NamedTuple):
    accepted: Int[Array, ""]  # So many drafts stand.
    token: Int[Array, ""]  # The backbone's own, which follows them.


def _leading(accepted: Bool[Array, " heads"], drafts: Drafts) -> Int[Array, ""]:
    return jnp.minimum(jnp.cumprod(accepted.astype(jnp.int32)).sum(), drafts.made)


def verify_exactly(
    drafts: Drafts, probs: Float[Array, "heads+1 codes"], key: PRNGKeyArray
) -> Verification:
    """Speculative sampling: the tokens are distributed just as `probs` says."""
    coins, last = jax.random.split(key)
    heads = jnp.arange(len(drafts.tokens))
    p, q = probs[heads, drafts.tokens], drafts.probs[heads, drafts.tokens]
    accepted = _leading(jax.random.uniform(coins, heads.shape) * q < p, drafts)
    refused = jnp.pad(drafts.probs, ((0, 1), (0, 0)))[accepted] * (accepted < drafts.made)
    rest = jnp.maximum(probs[accepted] - refused, 0)
    return Verification(accepted, draw(jnp.where(rest.any(), rest, probs[accepted]), last))


def verify_by_rank(
    drafts: Drafts,
    probs: Float[Array, "heads+1 codes"],
    logits: Float[Array, "heads+1 codes"],
    key: PRNGKeyArray,
) -> Verification:
    """The authors' rule, which is biased: a draft stands if it is among the backbone's best 50."""
    own = jnp.take_along_axis(logits[:-1], drafts.tokens[:, None], axis=1)
    accepted = _leading((logits[:-1] > own).sum(axis=1) < _LOSSY_RANK, drafts)
    redrawn = jax.nn.softmax(logits[accepted] / _LOSSY_TEMPERATURE)
    return Verification(
        accepted, draw(jnp.where(accepted < drafts.made, redrawn, probs[accepted]), key)
    )


class Text(NamedTuple):
    """What has arrived of a segment. In a batch, this and `Progress` lead with an axis of slots."""

    tokens: Int[Any, "*slots max_text_tokens"]  # Then NO_TEXT.
    known: Int[Any, "*slots"]
    ended: Bool[Any, "*slots"]
    language: Int[Any, "*slots"]
    seed: UInt32[Any, "*slots"]
    number: Int[Any, "*slots"]  # Among its stream's segments.


class Progress(NamedTuple):
    tokens: Int[Any, "*slots capacity"]
    length: Int[Any, "*slots"]  # Of `tokens`. The cache holds all but the last of them.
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
    """Equal steps share their compiled code."""

    model: TrackModel
    draft_heads: MtpHeads | None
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
        """Late text stalls the model: padding in its place would mean that the text has ended."""
        needed = progress.length + 1 + self.heads * (progress.length > 0)
        return ~self.finished(progress, text) & (text.ended | (text.known >= needed))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def advance(
        self, params: PyTree, state: TokenState, text: Text, until: Int[Array, " slots"]
    ) -> TokenState:
        """Backbone passes until each slot has `until` tokens, runs out of text or ends."""

        def active(state: TokenState) -> Bool[Array, " slots"]:
            return (state.progress.length < until) & self.can_run(state.progress, text)

        return jax.lax.while_loop(
            lambda state: active(state).any(),
            lambda state: self._pass(params, state, text, active(state)),
            state,
        )

    def verify(
        self, drafts: Drafts, probs: Array, logits: Array, key: PRNGKeyArray
    ) -> Verification:
        if self.sampling.verification == "exact":
            return verify_exactly(drafts, probs, key)
        return verify_by_rank(drafts, probs, logits, key)

    def _pass(
        self, params: PyTree, state: TokenState, text: Text, active: Bool[Array, " slots"]
    ) -> TokenState:
        """Draft, read the last token and the drafts, verify, and forget what was refused."""
        model, progress = self.model.with_params(params["flashtts"]), state.progress
        places = progress.length[:, None] + jnp.arange(self.heads + 1)
        may_end = text.ended[:, None] & (places >= 2 * text.known[:, None])
        keys = jax.vmap(self._keys)(text, progress.length)

        states = state.hidden[:, None][:, :0]
        if self.draft_heads and self.heads:
            states = self.draft_heads.with_params(params["draft_heads"])(state.hidden)
        logits = model.speech_logits(states[:, : self.heads])
        logits = without_end(logits, may_end[:, :-1])
        progress, drafts = jax.vmap(self._draft)(progress, logits, keys[:, :-1])

        before = jnp.take_along_axis(progress.tokens, places - 1, axis=1, mode="clip")
        speech = jnp.where(places > 0, before, model.config.layout.boundary)
        words = jnp.take_along_axis(text.tokens, places, axis=1, mode="clip")
        inputs = model.embed_tracks(speech, words, text.language[:, None])
        widths = active * (self.heads + 1)
        hidden, cache = model.backbone.extend(inputs, widths, state.cache, self._capacity)
        logits = without_end(model.speech_logits(hidden), may_end)
        progress, accepted = jax.vmap(self._settle)(progress, text, drafts, logits, keys[:, -1])

        # The refused drafts' slots are overwritten before any later position can see them.
        cache = cache._replace(length=state.cache.length + active * (accepted + 1))
        new = progress, hidden[jnp.arange(len(hidden)), accepted]
        progress, hidden = where_active(active, new, (state.progress, state.hidden))
        return TokenState(progress, cache, hidden)

    # The rest is for one slot.

    def _keys(self, text: Text, length: Int[Array, ""]) -> PRNGKeyArray:
        segment = jax.random.fold_in(jax.random.key(text.seed), text.number)
        return jax.random.split(jax.random.fold_in(segment, length), self.heads + 1)

    def _distribution(self, logits: Array, tokens: Array, place: Array) -> Float[Array, " codes"]:
        before = place - 1 - jnp.arange(self.sampling.repeat_window)
        recent = jnp.where(before >= 0, tokens[before], -1)
        return token_distribution(logits, recent, self.sampling)

    def _draft(
        self, progress: Progress, logits: Float[Array, "heads codes"], keys: PRNGKeyArray
    ) -> tuple[Progress, Drafts]:
        """The drafts are also written after the tokens."""
        tokens, probs = progress.tokens, jnp.zeros_like(logits)
        places = progress.length + jnp.arange(self.heads)
        for k in range(self.heads):
            probs = probs.at[k].set(self._distribution(logits[k], tokens, places[k]))
            tokens = tokens.at[places[k]].set(draw(probs[k], keys[k]))
        drafts = Drafts(tokens[places], probs, self.heads * (progress.length > 0))
        return progress._replace(tokens=tokens), drafts

    def _settle(
        self,
        progress: Progress,
        text: Text,
        drafts: Drafts,
        logits: Float[Array, "heads+1 codes"],
        key: PRNGKeyArray,
    ) -> tuple[Progress, Int[Array, ""]]:
        """Also gives the number of drafts that stand."""
        count, layout = progress.length, self.model.config.layout
        places = count + jnp.arange(self.heads + 1)
        probs = jax.vmap(self._distribution, (0, None, 0))(logits, progress.tokens, places)
        accepted, token = self.verify(drafts, probs, logits, key)
        tokens = progress.tokens.at[count + accepted].set(token)
        made = jnp.cumprod((tokens[places] != layout.boundary) & (places <= count + accepted)).sum()
        room = layout.speech_limit(text.known) - count
        made, stopped = jnp.minimum(made, room), (made <= accepted) & (made < room)
        numbers = jnp.arange(self.heads)
        checked = numbers < jnp.minimum(jnp.minimum(accepted, made) + 1, drafts.made)
        counts = progress.checked + checked, progress.accepted + (checked & (numbers < accepted))
        return Progress(tokens, count + made, stopped, progress.passes + 1, *counts), accepted
