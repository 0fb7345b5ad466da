"""The compiled steps that turn segments of text into speech tokens, one in each slot."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.models.flashtts.language_model import DraftHeads, TrackModel
from unistream_jax.models.flashtts.sampling import TokenSampling
from unistream_jax.streaming.flashtts import speculation
from unistream_jax.streaming.flashtts.speculation import Drafts, Verdict
from unistream_jax.streaming.slots import where_active, with_cache_row, with_slot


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
    draft_heads: DraftHeads | None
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
        hidden, cache = model.read(inputs, jnp.ones(1, jnp.int32), own.cache, self._capacity)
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

    def verify(self, drafts: Drafts, chances: Array, logits: Array, key: PRNGKeyArray) -> Verdict:
        if self.sampling.verification == "exact":
            return speculation.verify_exactly(drafts, chances, key)
        return speculation.verify_by_rank(drafts, chances, logits, key)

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
        logits = speculation.without_end(logits, may_end[:, :-1])
        progress, drafts = jax.vmap(self._draft)(progress, logits, keys[:, :-1])

        before = jnp.take_along_axis(progress.tokens, places - 1, axis=1, mode="clip")
        speech = jnp.where(places > 0, before, model.config.layout.boundary)
        words = jnp.take_along_axis(text.tokens, places, axis=1, mode="clip")
        inputs = model.embed_tracks(speech, words, text.language[:, None])
        widths = active * (self.heads + 1)
        hidden, cache = model.backbone.extend(inputs, widths, state.cache, self._capacity)
        logits = speculation.without_end(model.speech_logits(hidden), may_end)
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
        return speculation.token_distribution(logits, recent, self.sampling)

    def _draft(
        self, progress: Progress, logits: Float[Array, "heads codes"], keys: PRNGKeyArray
    ) -> tuple[Progress, Drafts]:
        """The drafts are also written after the tokens."""
        tokens, chances = progress.tokens, jnp.zeros_like(logits)
        places = progress.length + jnp.arange(self.heads)
        for k in range(self.heads):
            chances = chances.at[k].set(self._distribution(logits[k], tokens, places[k]))
            tokens = tokens.at[places[k]].set(speculation.draw(chances[k], keys[k]))
        drafts = Drafts(tokens[places], chances, self.heads * (progress.length > 0))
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
        chances = jax.vmap(self._distribution, (0, None, 0))(logits, progress.tokens, places)
        accepted, token = self.verify(drafts, chances, logits, key)
        tokens = progress.tokens.at[count + accepted].set(token)
        made = jnp.cumprod((tokens[places] != layout.boundary) & (places <= count + accepted)).sum()
        room = layout.speech_limit(text.known) - count
        made, stopped = jnp.minimum(made, room), (made <= accepted) & (made < room)
        numbers = jnp.arange(self.heads)
        checked = numbers < jnp.minimum(jnp.minimum(accepted, made) + 1, drafts.made)
        counts = progress.checked + checked, progress.accepted + (checked & (numbers < accepted))
        return Progress(tokens, count + made, stopped, progress.passes + 1, *counts), accepted
