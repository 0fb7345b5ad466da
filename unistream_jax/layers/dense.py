"""Dense layers, and the sinusoidal embedding of a flow's time."""

from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from unistream_jax.layers.execution import GATED
from unistream_jax.layers.network import parameter
from unistream_jax.layers.quantization import InferenceKernel
from unistream_jax.layers.sharding import gathered, shard_rows

_FAN_IN_UNIFORM = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


class Linear(nn.Module):
    """A dense layer, sharded for training. Its `kernel` is an array or an `InferenceKernel`.

    Attributes:
        features: The size of the output's last axis.
        bias: Whether to add a bias.
        zero: Whether the kernel starts at zero, which makes a residual branch the identity.
    """

    features: int
    bias: bool = False
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        flat = shard_rows(x.reshape(-1, x.shape[-1]), split_features=True)
        kernel: Array | InferenceKernel | None = self.get_variable("params", "kernel")
        if isinstance(kernel, InferenceKernel):
            y = kernel.project(flat).astype(x.dtype)
        else:
            start = nn.initializers.zeros if self.zero else _FAN_IN_UNIFORM
            kernel = parameter(self, "kernel", start, (x.shape[-1], self.features))
            y = self._with_lora(flat, flat @ gathered(kernel, x.dtype))
        y = shard_rows(y, split_features=True).reshape(*x.shape[:-1], -1)
        if self.bias:
            y += parameter(self, "bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y

    @nn.nowrap
    def _with_lora(self, x: Float[Array, "rows inputs"], y: Float[Array, "rows features"]) -> Array:
        """Adds the low-rank update, if `train.lora` has put its two factors beside the kernel."""
        if self.has_variable("params", "lora_a"):
            own = self.variables["params"]
            y += x @ own["lora_a"].astype(x.dtype) @ own["lora_b"].astype(x.dtype)
        return y


def projections(
    parent: nn.Module,
    x: Float[Array, "*batch inputs"],
    sizes: Mapping[str, int],
    fused: str,
    bias: bool = False,
) -> Sequence[Float[Array, "*batch _features"]]:
    """Applies a `Linear` for each name. Inference weights hold one for all, named `fused`."""
    if not parent.has_variable("params", fused):
        return [Linear(size, bias, name=name)(x) for name, size in sizes.items()]
    joined = Linear(sum(sizes.values()), bias, name=fused)(x)
    return jax.lax.split(joined, [*sizes.values()], axis=x.ndim - 1)


class SwiGLU(nn.Module):
    """A gated MLP. With `zero`, its output projection starts at zero."""

    hidden: int
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        sizes = {"gate_proj": self.hidden, "up_proj": self.hidden}
        gate, up = (checkpoint_name(y, GATED) for y in projections(self, x, sizes, "gate_up_proj"))
        return Linear(x.shape[-1], zero=self.zero, name="down_proj")(nn.silu(gate) * up)


# Mean flow differentiates by time, and the usual features of 1000 t would swamp its target.
FASTEST_RADIANS = 16.0


def time_features(t: Float[Array, "*batch 1"], count: int) -> Float[Array, "*batch count"]:
    """Returns sinusoidal features. All are 0 at t = 0, so an empty interval embeds to zero."""
    angles = t * np.geomspace(0.5, FASTEST_RADIANS, count // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles) - 1], axis=-1)
