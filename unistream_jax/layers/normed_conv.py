"""Convolutions with weight or spectral normalisation."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PyTree

from unistream_jax.layers.causal_conv import FrameMask, Signal, with_context
from unistream_jax.layers.execution import target_platform
from unistream_jax.layers.network import parameter
from unistream_jax.layers.sharding import gathered, on_own_rows, shard_rows

_FEW_CHANNELS = 64
_FEW_OUTPUTS = 8  # They fill at most half of a vector register.


def convolve(
    x: Float[Array, "batch *axes inputs"],
    kernel: Float[Array, "*taps group_inputs outputs"],
    stride: int = 1,
    dilation: int = 1,
) -> Float[Array, "batch *shorter outputs"]:
    """Convolves one or two axes, with `stride` along the last and `dilation` along the first."""
    groups = x.shape[-1] // kernel.shape[-2]
    if target_platform() == "cpu":
        if groups > 1:  # XLA's own grouped gradient is 25 times slower there.
            parts = zip(jnp.split(x, groups, -1), jnp.split(kernel, groups, -1), strict=True)
            return jnp.concatenate([convolve(*part, stride, dilation) for part in parts], axis=-1)
        dense = dilation == 1 or x.ndim == 4  # Along the last axis.
        if dense and stride > 1 and x.shape[-1] <= _FEW_CHANNELS:
            (x, kernel), stride = _strides_as_channels(x, kernel, stride), 1
        if dense and stride == 1 and kernel.shape[-1] <= _FEW_OUTPUTS:
            return _steps_as_outputs(x, kernel, dilation)
    if groups > 1:  # For the kernel's gradient, XLA would gather the whole batch.
        return on_own_rows(lambda x, kernel: _plain(x, kernel, stride, dilation), x, kernel)
    return _plain(x, kernel, stride, dilation)


def _plain(x: Array, kernel: Array, stride: int, dilation: int) -> Array:
    axes = "HW"[: x.ndim - 2]
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (1,) * (len(axes) - 1) + (stride,),
        "VALID",
        rhs_dilation=(dilation,) + (1,) * (len(axes) - 1),
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1] // kernel.shape[-2],
    )


def _steps_as_outputs(x: Array, kernel: Array, dilation: int) -> Array:
    """Computes several steps at once, with shifted copies of the kernel side by side."""
    taps, _, outputs = kernel.shape[-3:]
    steps, length = 4 if taps >= 7 else 2, x.shape[-2] - taps + 1
    lead = [(0, 0)] * (kernel.ndim - 3)
    copies = [jnp.pad(kernel, [*lead, (i, steps - 1 - i), (0, 0), (0, 0)]) for i in range(steps)]
    x = jnp.pad(x, [*lead, (0, 0), (0, -length % steps), (0, 0)])
    y = _plain(*_strides_as_channels(x, jnp.concatenate(copies, -1), steps), 1, dilation)
    return y.reshape(*y.shape[:-2], -1, outputs)[..., :length, :]


def _strides_as_channels(x: Array, kernel: Array, stride: int) -> tuple[Array, Array]:
    """Returns operands that give the same result with a stride of 1."""
    taps = kernel.shape[-3]
    spans = -(-taps // stride)
    length = ((x.shape[-2] - taps) // stride + spans) * stride
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, stride), (0, 0)])[..., :length, :]
    kernel = jnp.pad(kernel, [(0, 0)] * (x.ndim - 3) + [(0, -taps % stride), (0, 0), (0, 0)])
    return (
        x.reshape(*x.shape[:-2], -1, stride * x.shape[-1]),
        kernel.reshape(*kernel.shape[:-3], spans, -1, kernel.shape[-1]),
    )


def convolve_transposed(
    x: Float[Array, "batch time inputs"], kernel: Float[Array, "taps inputs outputs"], stride: int
) -> Float[Array, "batch longer outputs"]:
    """Computes one product and an overlap-add. The result ends on a whole stride."""
    taps, _, outputs = kernel.shape
    spans = -(-taps // stride)
    products = x @ kernel.swapaxes(0, 1).reshape(x.shape[-1], -1)
    products = jnp.pad(products, ((0, 0), (0, 0), (0, -taps % stride * outputs)))
    parts = enumerate(jnp.split(products, spans, axis=-1))
    shifted = [jnp.pad(part, ((0, 0), (i, spans - 1 - i), (0, 0))) for i, part in parts]
    return sum(shifted[1:], shifted[0]).reshape(len(x), -1, outputs)


SINGULAR = "singular_vector"  # No gradient trains it; `refreshed_singular_vectors` does.


# These two are jitted so that the many layers of one shape are traced and differentiated once.
@jax.jit
def _weight_norm(
    kernel: Float[Array, "*inputs features"], scale: Float[Array, " features"]
) -> Float[Array, "*inputs features"]:
    matrix = kernel.reshape(-1, len(scale))
    return kernel * (scale * jax.lax.rsqrt(jnp.sum(jnp.square(matrix), axis=0) + 1e-12))


@jax.jit
def _spectral_norm(
    kernel: Float[Array, "*inputs features"], vector: Float[Array, " features"]
) -> Float[Array, "*inputs features"]:
    image = kernel.reshape(-1, len(vector)) @ jax.lax.stop_gradient(vector)
    return kernel * jax.lax.rsqrt(jnp.sum(jnp.square(image)) + 1e-12)


class NormedConv(nn.Module):
    """The base of convolutions with weight norm. Each output's weights start at the norm `gain`.

    With `spectral`, the kernel is divided by its largest singular value instead.
    """

    features: int
    taps: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    causal: bool = False
    gain: float = 1.0
    spectral: bool = False

    def weights(self, x: Array, *taps: int) -> tuple[Array, Float[Array, " features"]]:
        """Returns the normalised kernel and the bias, in the type of `x`."""
        shape = (*taps, x.shape[-1] // self.groups, self.features)
        kernel = parameter(
            self, "kernel", nn.initializers.normal(math.prod(shape[:-1]) ** -0.5), shape
        )
        bias = parameter(self, "bias", nn.initializers.zeros, (self.features,))
        if self.spectral:
            start = nn.initializers.constant(self.features**-0.5)
            kernel = _spectral_norm(kernel, parameter(self, SINGULAR, start, (self.features,)))
        else:
            start = nn.initializers.constant(self.gain)
            kernel = _weight_norm(kernel, parameter(self, "scale", start, (self.features,)))
        return gathered(kernel, x.dtype), bias.astype(x.dtype)


class Conv(NormedConv):
    """A 1-D convolution, which gives one output for each `stride` inputs."""

    @nn.compact
    def __call__(self, x: Signal, mask: FrameMask = None) -> Signal:
        kernel, bias = self.weights(x, self.taps)
        span = (self.taps - 1) * self.dilation + 1 - self.stride + -x.shape[1] % self.stride
        joined = with_context(shard_rows(x), span, self.causal, mask)
        return convolve(joined, kernel, self.stride, self.dilation) + bias


class Upsample(NormedConv):
    """A transposed convolution, which gives `stride` outputs for each input."""

    @nn.compact
    def __call__(self, x: Signal, mask: FrameMask = None) -> Signal:
        kernel, bias = self.weights(x, self.taps)
        past = -(-self.taps // self.stride) - 1 if self.causal else 0
        first = past * self.stride if self.causal else (self.taps - self.stride) // 2
        joined = with_context(shard_rows(x), past, self.causal, mask)
        y = convolve_transposed(joined, kernel, self.stride)
        return y[:, first : first + x.shape[1] * self.stride] + bias


class SpectrumConv(NormedConv):
    """A 2-D convolution over three frames, `dilation` apart, and `taps` strided frequencies."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch frames frequencies width"]
    ) -> Float[Array, "batch frames fewer features"]:
        kernel, bias = self.weights(x, 3, self.taps)
        padded = jnp.pad(
            shard_rows(x), ((0, 0), (self.dilation,) * 2, (self.taps // 2,) * 2, (0, 0))
        )
        return convolve(padded, kernel, self.stride, self.dilation) + bias


def refreshed_singular_vectors(params: PyTree) -> dict[str, Array]:
    """Returns each spectral norm's vector after one round of power iteration, by flat name."""
    flat, refreshed = flatten_dict(params, sep="/"), {}
    for name in (name for name in flat if name.endswith(SINGULAR)):
        matrix = flat[name.removesuffix(SINGULAR) + "kernel"].reshape(-1, len(flat[name]))
        vector = (matrix @ flat[name]) @ matrix
        refreshed[name] = vector / jnp.linalg.norm(vector)
    return refreshed
