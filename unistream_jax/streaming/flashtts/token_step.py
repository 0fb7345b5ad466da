"""The compiled steps that turn one segment of text into speech tokens."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.models.flashtts.language_model import DraftHeads, TrackModel
from unistream_jax.models.flashtts.sampling import TokenSampling
from unistream_jax.streaming.flashtts import speculation
from unistream_jax.streaming.flashtts.speculation import Drafts, Verdict


class Text(NamedTuple):
    """What has arrived of a segment."""

    tokens: Int[Any, " max_text_tokens"]  # Then NO_TEXT.
    known: Int[Any, ""]
    ended: Bool[Any, ""]
    language: Int[Any, ""]


class Progress(NamedTuple):
    tokens: Int[Any, " capacity"]
    length: Int[Any, ""]  # Of `tokens`. The cache holds all but the last of them.
    stopped: Bool[Any, ""]  # The model has drawn the end.
    passes: Int[Any, ""]
    checked: Int[Any, " heads"]  # Each head's drafts that followed only accepted ones.
    accepted: Int[Any, " heads"]


class TokenState(NamedTuple):
    progress: Progress
    cache: KVCache
    hidden: Float[Array, " width"]  # What predicted the last token; the next drafts come from it.
    key: PRNGKeyArray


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

    @functools.partial(jax.jit, static_argnums=0)
    def start(
        self,
        params: PyTree,
        speaker: Float[Array, " speaker"],
        seed: UInt32[Array, ""],
        segment: Int[Array, ""],
    ) -> TokenState:
        model, one = self.model.with_params(params["flashtts"]), jnp.ones(1, jnp.int32)
        cache = empty_cache(model.config.backbone, one, self._capacity + 1, model.dtype)
        hidden, cache = model.read(
            model.embed_speaker(speaker[None, None]), one, cache, self._capacity
        )
        zero, each = jnp.zeros((), jnp.int32), jnp.zeros(self.heads, jnp.int32)
        progress = Progress(jnp.zeros(self._capacity, jnp.int32), zero, zero > 0, zero, each, each)
        key = jax.random.fold_in(jax.random.key(seed), segment)
        return TokenState(progress, cache, hidden[0], key)

    def finished(self, progress: Progress, text: Text) -> Any:
        limit = self.model.config.layout.speech_limit(text.known)
        return progress.stopped | (text.ended & (progress.length >= limit))

    def can_run(self, progress: Progress, text: Text) -> Any:
        """Late text stalls the model: padding in its place would mean that the text has ended."""
        needed = progress.length + 1 + self.heads * (progress.length > 0)
        return ~self.finished(progress, text) & (text.ended | (text.known >= needed))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def advance(
        self, params: PyTree, state: TokenState, text: Text, until: Int[Array, ""]
    ) -> TokenState:
        """Backbone passes until there are `until` tokens, the text runs out or the speech ends."""
        return jax.lax.while_loop(
            lambda state: (state.progress.length < until) & self.can_run(state.progress, text),
            lambda state: self._pass(params, state, text),
            state,
        )

    def verify(self, drafts: Drafts, chances: Array, logits: Array, key: PRNGKeyArray) -> Verdict:
        if self.sampling.verification == "exact":
            return speculation.verify_exactly(drafts, chances, key)
        return speculation.verify_by_rank(drafts, chances, logits, key)

    def _pass(self, params: PyTree, state: TokenState, text: Text) -> TokenState:
        """Draft, read the last token and the drafts, verify, and forget what was refused."""
        model, progress = self.model.with_params(params["flashtts"]), state.progress
        count, end, heads = progress.length, model.config.layout.boundary, self.heads
        keys = jax.random.split(jax.random.fold_in(state.key, count), heads + 1)
        places = count + jnp.arange(heads + 1)
        may_end = text.ended & (places >= 2 * text.known)

        def distribution(logits: Array, tokens: Array, place: Array) -> Array:
            before = place - 1 - jnp.arange(self.sampling.repeat_window)
            recent = jnp.where(before >= 0, tokens[before], -1)
            return speculation.token_distribution(logits, recent, self.sampling)

        tokens, drafted = progress.tokens, jnp.zeros((heads, end + 1))
        if self.draft_heads and heads:
            states = self.draft_heads.with_params(params["draft_heads"])(state.hidden[None])[0]
            logits = speculation.without_end(model.speech_logits(states[:heads]), may_end[:-1])
            for k in range(heads):
                drafted = drafted.at[k].set(distribution(logits[k], tokens, places[k]))
                tokens = tokens.at[places[k]].set(speculation.draw(drafted[k], keys[k]))
        drafts = Drafts(tokens[places[:-1]], drafted, heads * (count > 0))

        speech = jnp.where(places > 0, tokens[places - 1], end)
        words = text.tokens.at[places].get(mode="clip")
        inputs = model.embed_tracks(speech, words, text.language)[None]
        width = jnp.array([heads + 1])
        hidden, cache = model.backbone.extend(inputs, width, state.cache, self._capacity)
        logits = speculation.without_end(model.speech_logits(hidden[0]), may_end)
        chances = jax.vmap(distribution, (0, None, 0))(logits, tokens, places)
        accepted, token = self.verify(drafts, chances, logits, keys[-1])

        tokens = tokens.at[count + accepted].set(token)
        made = jnp.cumprod((tokens[places] != end) & (places <= count + accepted)).sum()
        room = model.config.layout.speech_limit(text.known) - count
        made, stopped = jnp.minimum(made, room), (made <= accepted) & (made < room)
        numbers = jnp.arange(heads)
        checked = numbers < jnp.minimum(jnp.minimum(accepted, made) + 1, drafts.made)
        progress = Progress(
            tokens,
            count + made,
            stopped,
            progress.passes + 1,
            progress.checked + checked,
            progress.accepted + (checked & (numbers < accepted)),
        )
        # The refused drafts' slots are overwritten before any later position can see them.
        cache = cache._replace(length=state.cache.length + accepted + 1)
        return TokenState(progress, cache, hidden[0, accepted], state.key)
