"""A DiT from speech tokens to log-mel frames, which attends within blocks of six tokens.

Its first layer also sees the next block, and some later ones the previous block. So as a stream
it runs one block late, and keeps its left context in the `stream` collection.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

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
    """The architecture of the token-to-mel DiT. The defaults are the paper's.

    Attributes:
        layers: The number of transformer layers.
        width: The size of the hidden states.
        heads: The number of attention heads.
        depth: The size of an attention head (`head_dim`).
        hidden: The inner size of the feed-forward layers (`mlp_dim`).
        token_width: The size of a speech token's embedding.
        time_features: The number of sinusoids that embed a flow time.
        looks_back: The layers that also attend to the previous block.
        frames_per_position: The number of mel frames at one position. A token has three.
        prediction: Whether the network predicts the `clean` frames or the `velocity`.
        codes: The number of speech codes. The stage sets it.
        speaker_features: The size of a speaker embedding. The stage sets it.
        guidance: The scale of classifier-free guidance, which is built into a distilled student.
        distilled: Whether this is a mean-flow student. The stage sets it.
    """

    layers: int = 16
    width: int = 768
    heads: int = 16
    depth: int = 64
    hidden: int = 1536
    token_width: int = 512
    time_features: int = 256
    looks_back: tuple[int, ...] = (5, 10, 15)
    frames_per_position: Literal[1, 3] = 1
    prediction: Literal["clean", "velocity"] = "clean"
    codes: int = 6561
    speaker_features: int = 192
    guidance: float = 2.0
    distilled: bool = False
    on_mel: ClassVar[bool] = True  # So an export may add a vocoder.

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "depth", "hidden", "token_width")
        require_range(self, 0, 100, "guidance")
        if self.depth % 2 or not all(0 < layer < self.layers for layer in self.looks_back):
            raise UserError("depth must be even, and looks_back must name layers after the first")

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        tokens, time = jnp.zeros((1, BLOCK_TOKENS), jnp.int32), jnp.zeros((1, 1, 1))
        given = Conditions(tokens, tokens == 0, jnp.zeros((1, self.speaker_features)))
        z = jnp.zeros((1, BLOCK_TOKENS, TOKEN_VALUES))
        return TokenToMel(self).init(key, z, time, time, given)["params"]


class Conditions(NamedTuple):
    """What the network is conditioned on. `present` is false on padding."""

    tokens: Int[Array, "batch tokens"]
    present: Bool[Array, "batch tokens"]
    speaker: Float[Array, "batch speaker"]

    def dropped(self, rows: Bool[Array, " batch"], codes: int) -> "Conditions":
        """Removes the tokens and the speaker from `rows`, for classifier-free guidance."""
        tokens = jnp.where(rows[:, None], codes, self.tokens)
        return Conditions(tokens, self.present, jnp.where(rows[:, None], 0, self.speaker))


class Prediction(NamedTuple):
    """The velocity at z, with each layer's hidden states."""

    z: Mel
    velocity: Mel
    states: list[Float[Array, "batch positions width"]]


def _previous(blocks: Float[Array, "batch blocks *rest"]) -> Float[Array, "batch blocks *rest"]:
    return WithPast(1)(blocks)[:, :-1]


def _modulated(x: Array, shift: Array, scale: Array) -> Array:
    normed = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6).astype(x.dtype)
    return normed * (1 + scale) + shift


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
        config, head_dim, length = self.config, self.config.depth, x.shape[2]
        modulation = jnp.split(Linear(6 * config.width, True, True, name="modulation")(time), 6, -1)
        normed, inner = _modulated(x, *modulation[:2]), config.heads * head_dim
        queries, keys, values = (Linear(inner, True, name=f"{n}_proj")(normed) for n in "qkv")
        seen = present
        if self.sees != "own":
            keys, values, seen = (
                jnp.concatenate([_previous(a), a], 2) for a in (keys, values, seen)
            )
        if self.sees == "next":
            x, queries, present = _previous(x), _previous(queries), seen[:, :, :length]

        def by_head(a: Array) -> Float[Array, "all_blocks heads length head_dim"]:
            return a.reshape(-1, a.shape[2], config.heads, head_dim).swapaxes(1, 2)

        frequencies = 1e4 ** (-jnp.arange(0, head_dim, 2) / head_dim)
        positions = jnp.arange(seen.shape[2])[None]
        own = positions[:, -length:] if self.sees == "previous" else positions[:, :length]
        mask = AttentionMask(seen.reshape(-1, 1, seen.shape[2]), own, None, None)
        queries = Rotation.at(own, frequencies)(by_head(queries))
        keys = Rotation.at(positions, frequencies)(by_head(keys))
        heads = attend(queries, None, keys, by_head(values), mask)
        attended = heads.swapaxes(1, 2).reshape(*x.shape[:3], inner)
        x += modulation[2] * Linear(config.width, True, name="o_proj")(attended)
        hidden = Linear(config.hidden, True, name="up_proj")(_modulated(x, *modulation[3:5]))
        x += modulation[5] * Linear(config.width, True, name="down_proj")(nn.gelu(hidden))
        return x, present


class TokenToMel(nn.Module):
    """The DiT. It takes noisy frames z, the flow times r <= t, and the conditions."""

    config: TokenToMelConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, z: Mel, r: Float[Array, "batch 1 1"], t: Float[Array, "batch 1 1"], given: Conditions
    ) -> Prediction:
        """Returns the prediction for the block before. Run it with `apply_streaming`."""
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
        present, states = blocked(given.present.repeat(repeats, 1)), []
        for n in range(config.layers):
            sees: Any = "next" if n == 0 else "previous" if n in config.looks_back else "own"
            x, present = _Layer(config, sees, name=f"layer_{n}")(x, present, time)
            states.append(x.reshape(len(z), -1, width))
        modulation = jnp.split(Linear(2 * width, True, True, name="final_modulation")(time), 2, -1)
        output = Linear(noisy.shape[-1], True, True, name="final_proj")(_modulated(x, *modulation))
        output, z = output.astype(jnp.float32).reshape(z.shape), _previous(noisy).reshape(z.shape)
        velocity = towards(output, z, t) if config.prediction == "clean" else output
        return Prediction(z, velocity, states)

    @nn.nowrap
    def guided(
        self, params: PyTree, state: PyTree, z: Mel, r: Array, t: Array, given: Conditions
    ) -> tuple[Prediction, PyTree]:
        """Streams a student's mean velocity, or a teacher's guided velocity at t."""
        if self.config.distilled:
            return apply_streaming(self, "__call__", params, state, z, r, t, given)
        z, t, given = jax.tree.map(lambda x: x.repeat(2, axis=0), (z, t, given))
        given = given.dropped(jnp.arange(len(z)) % 2 == 1, self.config.codes)
        (z, u, states), state = apply_streaming(self, "__call__", params, state, z, t, t, given)
        velocity = u[1::2] + self.config.guidance * (u[::2] - u[1::2])
        return Prediction(z[::2], velocity, [x[::2] for x in states]), state

    @nn.nowrap
    def predict(
        self, params: PyTree, z: Mel, r: Array, t: Array, given: Conditions, guided: bool = False
    ) -> Prediction:
        """Runs whole utterances, as a stream that ends with one block of padding."""

        def longer(x: Array) -> Array:
            return jnp.pad(x, [(0, 0), (0, BLOCK_TOKENS)] + [(0, 0)] * (x.ndim - 2))

        given = Conditions(longer(given.tokens), longer(given.present), given.speaker)
        run = self.guided if guided else functools.partial(apply_streaming, self, "__call__")
        late, blocks = run(params, {}, longer(z), r, t, given)[0], 1 + z.shape[1] // BLOCK_TOKENS
        return jax.tree.map(lambda x: x[:, x.shape[1] // blocks :], late)

    @nn.nowrap
    def velocity(self, *inputs: Any, **options: Any) -> Mel:
        """Returns the velocity of `predict` alone."""
        return self.predict(*inputs, **options).velocity
