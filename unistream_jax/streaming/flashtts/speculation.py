"""The distribution that a speech token is drawn from, and two rules that verify drafts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from unistream_jax.models.flashtts.sampling import TokenSampling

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


def draw(chances: Float[Array, " codes"], key: PRNGKeyArray) -> Int[Array, ""]:
    return jax.random.categorical(key, jnp.log(chances))


class Drafts(NamedTuple):
    """Only the first `made` are in play."""

    tokens: Int[Array, " heads"]
    chances: Float[Array, "heads codes"]  # What each was drawn from.
    made: Int[Array, ""]


class Verdict(NamedTuple):
    accepted: Int[Array, ""]  # So many drafts stand.
    token: Int[Array, ""]  # The backbone's own, which follows them.


def _leading(accepted: Bool[Array, " heads"], drafts: Drafts) -> Int[Array, ""]:
    return jnp.minimum(jnp.cumprod(accepted.astype(jnp.int32)).sum(), drafts.made)


def verify_exactly(
    drafts: Drafts, chances: Float[Array, "heads+1 codes"], key: PRNGKeyArray
) -> Verdict:
    """Speculative sampling: the tokens are distributed just as `chances` says."""
    coins, last = jax.random.split(key)
    heads = jnp.arange(len(drafts.tokens))
    p, q = chances[heads, drafts.tokens], drafts.chances[heads, drafts.tokens]
    accepted = _leading(jax.random.uniform(coins, heads.shape) * q < p, drafts)
    refused = jnp.pad(drafts.chances, ((0, 1), (0, 0)))[accepted] * (accepted < drafts.made)
    rest = jnp.maximum(chances[accepted] - refused, 0)
    return Verdict(accepted, draw(jnp.where(rest.any(), rest, chances[accepted]), last))


def verify_by_rank(
    drafts: Drafts,
    chances: Float[Array, "heads+1 codes"],
    logits: Float[Array, "heads+1 codes"],
    key: PRNGKeyArray,
) -> Verdict:
    """The authors' rule, which is biased: a draft stands if it is among the backbone's best 50."""
    own = jnp.take_along_axis(logits[:-1], drafts.tokens[:, None], axis=1)
    accepted = _leading((logits[:-1] > own).sum(axis=1) < _LOSSY_RANK, drafts)
    redrawn = jax.nn.softmax(logits[accepted] / _LOSSY_TEMPERATURE)
    return Verdict(
        accepted, draw(jnp.where(accepted < drafts.made, redrawn, chances[accepted]), key)
    )
