"""A DiT from speech tokens to log-mel frames, which attends within blocks of six tokens.

Its first layer also sees the next block, and some later ones the previous block. So as a stream
it runs one block late, and keeps its left context in the `stream` collection.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import MELS_PER_TOKEN, TOKEN_VALUES
from unistream_jax.errors import UserError
from unistream_jax.layers.attention import AttentionMask, Rotation, attend
from unistream_jax.layers.causal_conv import WithPast, apply_streaming
from unistream_jax.layers.dense import Linear, time_features
from unistream_jax.layers.sharding import Table
from unistream_jax.losses.codec import unit
from unistream_jax.losses.mean_flow import towards
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range

BLOCK_TOKENS = 6
Mel = Float[Array, "batch tokens values"]  # Three frames a token, less the typical level.


@register_part("flashtts/token_to_mel")
@dataclass(frozen=True)
class TokenToMelConfig:
    """The defaults are the paper's. A stage sets the last four."""

    layers: int = 16
    width: int = 768
    heads: int = 16
    depth: int = 64
    hidden: int = 1536
    token_width: int = 512
    time_features: int = 256
    looks_back: tuple[int, ...] = (5, 10, 15)  # The layers that see the previous block.
    frames_per_position: Literal[1, 3] = 1
    prediction: Literal["clean", "velocity"] = "clean"
    codes: int = 6561
    speaker_features: int = 192
    guidance: float = 2.0  # A teacher applies it; a student has it built in.
    distilled: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "depth", "hidden", "token_width")
        require_range(self, 0, 100, "guidance")
        if self.head_dim % 2 or not all(0 < layer < self.layers for layer in self.looks_back):
            raise UserError("depth must be even, and looks_back must name layers after the first")

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        tokens, time = jnp.zeros((1, BLOCK_TOKENS), jnp.int32), jnp.zeros((1, 1, 1))
        given = Conditions(tokens, tokens == 0, jnp.zeros((1, self.speaker_features)))
        z = jnp.zeros((1, BLOCK_TOKENS, TOKEN_VALUES))
        return TokenToMel(self).init(key, z, time, time, given)["params"]


class Conditions(NamedTuple):
    tokens: Int[Array, "batch tokens"]
    present: Bool[Array, "batch tokens"]
    speaker: Float[Array, "batch speaker"]

    def dropped(self, rows: Bool[Array, " batch"], codes: int) -> "Conditions":
        """Without tokens and speaker in `rows`, for guidance."""
        tokens = jnp.where(rows[:, None], codes, self.tokens)
        return Conditions(tokens, self.present, jnp.where(rows[:, None], 0, self.speaker))


def _previous(blocks: Float[Array, "batch blocks *rest"]) -> Float[Array, "batch blocks *rest"]:
    return WithPast(1)(blocks)[:, :-1]


def _modulated(x: Array, shift: Array, scale: Array) -> Array:
    return (
        jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6).astype(x.dtype) * (1 + scale)
        + shift
    )


class _Layer(nn.Module):
    config: TokenToMelConfig
    sees: Literal["own", "next", "previous"]

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch blocks length width"],
        present: Bool[Array, "batch blocks length"],
        time: Float[Array, "batch 1 1 width"],
    ) -> tuple[Array, Array]:
        config, length = self.config, x.shape[2]
        modulation = jnp.split(Linear(6 * config.width, True, True, name="modulation")(time), 6, -1)
        normed, inner = _modulated(x, *modulation[:2]), config.heads * config.head_dim
        queries, keys, values = (Linear(inner, True, name=f"{n}_proj")(normed) for n in "qkv")
        seen = present
        if self.sees != "own":
            keys, values, seen = (
                jnp.concatenate([_previous(a), a], 2) for a in (keys, values, seen)
            )
        if self.sees == "next":
            x, queries, present = _previous(x), _previous(queries), seen[:, :, :length]

        def by_head(a: Array) -> Float[Array, "all_blocks heads length depth"]:
            return a.reshape(-1, a.shape[2], config.heads, config.head_dim).swapaxes(1, 2)

        frequencies = 1e4 ** (-jnp.arange(0, config.head_dim, 2) / config.head_dim)
        places = jnp.arange(seen.shape[2])[None]
        own = places[:, -length:] if self.sees == "previous" else places[:, :length]
        view = AttentionMask(seen.reshape(-1, 1, seen.shape[2]), own, None, None)
        queries = Rotation.at(own, frequencies)(by_head(queries))
        heads = attend(
            queries, None, Rotation.at(places, frequencies)(by_head(keys)), by_head(values), view
        )
        attended = heads.swapaxes(1, 2).reshape(*x.shape[:3], inner)
        x += modulation[2] * Linear(config.width, True, name="o_proj")(attended)
        hidden = Linear(config.hidden, True, name="up_proj")(_modulated(x, *modulation[3:5]))
        x += modulation[5] * Linear(config.width, True, name="down_proj")(nn.gelu(hidden))
        return x, present


class TokenToMel(nn.Module):
    config: TokenToMelConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, z: Mel, r: Float[Array, "batch 1 1"], t: Float[Array, "batch 1 1"], given: Conditions
    ) -> tuple[Mel, Mel]:
        """z and its velocity, both one block late. Run it with `apply_streaming`."""
        config, width = self.config, self.config.width
        repeats = MELS_PER_TOKEN // config.frames_per_position

        def blocked(by_position: Array) -> Array:
            return by_position.reshape(len(z), -1, BLOCK_TOKENS * repeats, *by_position.shape[2:])

        def embedded(name: str, time: Array, zero: bool = False) -> Array:
            features = time_features(time[:, None], config.time_features).astype(self.dtype)
            return Linear(width, not zero, zero, name=name)(features)

        time = embedded("time_fc1", t) + embedded("interval", t - r, zero=True)
        time = nn.silu(Linear(width, True, name="time_fc2")(nn.silu(time)))
        start, rows = nn.initializers.normal(1), (config.codes + 1, config.token_width)
        tokens = Table(jnp.asarray(self.param("embedding", start, rows)), self.dtype)[given.tokens]
        voice = (unit(given.speaker) * config.speaker_features**0.5).astype(self.dtype)
        x = Linear(width, True, name="token_proj")(tokens)
        x = blocked((x + Linear(width, name="speaker_proj")(voice)[:, None]).repeat(repeats, 1))
        noisy = blocked(z.reshape(len(z), -1, TOKEN_VALUES // repeats))
        x += Linear(width, name="noisy_proj")(noisy.astype(self.dtype))
        present = blocked(given.present.repeat(repeats, 1))
        for n in range(config.layers):
            sees: Any = "next" if n == 0 else "previous" if n in config.looks_back else "own"
            x, present = _Layer(config, sees, name=f"layer_{n}")(x, present, time)
        shift, scale = jnp.split(
            Linear(2 * width, True, True, name="final_modulation")(time), 2, -1
        )
        output = Linear(noisy.shape[-1], True, True, name="final_proj")(_modulated(x, shift, scale))
        output, z = output.astype(jnp.float32).reshape(z.shape), _previous(noisy).reshape(z.shape)
        return z, towards(output, z, t) if config.prediction == "clean" else output

    @nn.nowrap
    def guided(
        self, params: PyTree, state: PyTree, z: Mel, r: Array, t: Array, given: Conditions
    ) -> tuple[Mel, Mel, PyTree]:
        """For a sampler: a student's mean velocity, or a teacher's guided velocity at t."""
        if self.config.distilled:
            (z, u), state = apply_streaming(self, "__call__", params, state, z, r, t, given)
            return z, u, state
        z, t, given = jax.tree.map(lambda x: x.repeat(2, axis=0), (z, t, given))
        given = given.dropped(jnp.arange(len(z)) % 2 == 1, self.config.codes)
        (z, u), state = apply_streaming(self, "__call__", params, state, z, t, t, given)
        return z[::2], u[1::2] + self.config.guidance * (u[::2] - u[1::2]), state

    @nn.nowrap
    def velocity(
        self, params: PyTree, z: Mel, r: Array, t: Array, given: Conditions, guided: bool = False
    ) -> Mel:
        """Of whole utterances: a stream of them, and then of one absent block."""

        def longer(x: Array) -> Array:
            return jnp.pad(x, [(0, 0), (0, BLOCK_TOKENS)] + [(0, 0)] * (x.ndim - 2))

        given = Conditions(longer(given.tokens), longer(given.present), given.speaker)
        if guided:
            u = self.guided(params, {}, longer(z), r, t, given)[1]
        else:
            (_, u), _ = apply_streaming(self, "__call__", params, {}, longer(z), r, t, given)
        return u[:, BLOCK_TOKENS:]
