"""Causal convolutions. Their past is the `stream` collection; offline is an empty collection."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from unistream_jax.layers.dense import Linear
from unistream_jax.layers.network import parameter
from unistream_jax.layers.norm import RMSNorm

STREAM = "stream"
Signal = Float[Array, "batch time width"]
# It tells non-causal layers which frames are not padding. None means all.
FrameMask = Bool[Array, "batch frames"] | None


def apply_streaming(
    module: nn.Module, method: str | Callable, params: PyTree, state: PyTree, *inputs: Any
) -> tuple[Any, PyTree]:
    """Runs `module` on the next piece of a stream. The state `{}` starts a stream."""
    variables = {"params": params, STREAM: state}
    output, updated = module.apply(variables, *inputs, method=method, mutable=[STREAM])
    return output, updated.get(STREAM, {})


def empty_state(module: nn.Module, method: str | Callable, params: PyTree, *inputs: Any) -> PyTree:
    """Returns the state `{}` with its arrays filled in, so that the step compiles only once."""
    shapes = jax.eval_shape(
        lambda *args: apply_streaming(module, method, args[0], {}, *args[1:])[1], params, *inputs
    )
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


class WithPast(nn.Module):
    """Puts the stream's previous `steps` inputs in front of these, or zeros at its start."""

    steps: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch time *width"]) -> Float[Array, "batch longer *width"]:
        shape = (len(x), self.steps, *x.shape[2:])
        past = self.variable(STREAM, "past", jnp.zeros, shape, x.dtype)
        joined = jnp.concatenate([past.value, x], axis=1)
        if not self.is_initializing():
            past.value = joined[:, x.shape[1] :]
        return joined


def with_context(x: Signal, span: int, causal: bool, mask: FrameMask = None) -> Signal:
    """Adds `span` steps: the stream's past, or else zeros on both sides and in masked frames."""
    if causal:
        return WithPast(span)(x)
    if mask is not None:
        x = jnp.where(jnp.repeat(mask, x.shape[1] // mask.shape[1], axis=1)[..., None], x, 0)
    return jnp.pad(x, ((0, 0), (span // 2, span - span // 2), (0, 0)))


class StridedConv(nn.Module):
    """A dense convolution whose kernel spans `spans` strides."""

    features: int
    stride: int
    spans: int = 2

    @nn.compact
    def __call__(self, x: Signal) -> Signal:
        steps = x.shape[1] // self.stride
        strides = WithPast(self.spans - 1)(x.reshape(len(x), steps, -1))
        windows = jnp.concatenate([strides[:, i : i + steps] for i in range(self.spans)], axis=-1)
        return Linear(self.features, bias=True, name="linear")(windows)


class TransposedConv(nn.Module):
    """Makes `stride` outputs from each input and the one before it."""

    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Signal) -> Signal:
        pairs = jnp.concatenate([x, WithPast(1)(x)[:, :-1]], axis=-1)
        y = Linear(self.stride * self.features, name="linear")(pairs)
        bias = parameter(self, "bias", nn.initializers.zeros, (self.features,))
        return y.reshape(len(x), -1, self.features) + bias.astype(x.dtype)


class DepthwiseConv(nn.Module):
    """A depthwise convolution as a sum of shifted products, which beats `lax.conv` on a CPU."""

    taps: int
    dilation: int = 1
    causal: bool = True

    @nn.compact
    def __call__(self, x: Signal, mask: FrameMask = None) -> Signal:
        _, steps, width = x.shape
        start = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")
        weights = parameter(self, "taps", start, (self.taps, width)).astype(x.dtype)
        bias = parameter(self, "bias", nn.initializers.zeros, (width,)).astype(x.dtype)
        joined = with_context(x, (self.taps - 1) * self.dilation, self.causal, mask)
        shifted = (joined[:, i * self.dilation :][:, :steps] for i in range(self.taps))
        return sum((each * weights[i] for i, each in enumerate(shifted)), bias)


class ConvBlock(nn.Module):
    """A residual block of a depthwise convolution over time and an MLP."""

    taps: int
    expansion: int = 2
    dilation: int = 1
    causal: bool = True

    @nn.compact
    def __call__(self, x: Signal, mask: FrameMask = None) -> Signal:
        width = x.shape[-1]
        mixed = DepthwiseConv(self.taps, self.dilation, self.causal, name="mixer")(x, mask)
        hidden = Linear(self.expansion * width, True, name="up_proj")(RMSNorm(1e-5)(mixed))
        return x + Linear(width, True, zero=True, name="down_proj")(nn.relu(hidden))
