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
from unistream_jax.layers.quantization import times_rows
from unistream_jax.layers.sharding import gathered, shard_rows

_FAN_IN_UNIFORM = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


class Linear(nn.Module):
    """`zero` starts the layer at zero, which makes a residual branch the identity.

    Given the parameters `lora_a` and `lora_b`, it acts as if its kernel had their product added.
    Given `rows` in place of a kernel, it uses those; see `layers.served`.
    """

    features: int
    bias: bool = False
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        flat = shard_rows(x.reshape(-1, x.shape[-1]), split_features=True)
        if self.has_variable("params", "rows"):
            own = self.variables["params"]
            y = times_rows(flat, own["rows"], own.get("scale")).astype(x.dtype)
        else:
            start = nn.initializers.zeros if self.zero else _FAN_IN_UNIFORM
            kernel = parameter(self, "kernel", start, (x.shape[-1], self.features))
            y = flat @ gathered(kernel, x.dtype)
        if self.has_variable("params", "lora_a"):
            low = flat @ self.variables["params"]["lora_a"].astype(x.dtype)
            y += low @ self.variables["params"]["lora_b"].astype(x.dtype)
        y = shard_rows(y, split_features=True).reshape(*x.shape[:-1], -1)
        if self.bias:
            y += parameter(self, "bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


def projections(
    parent: nn.Module,
    x: Float[Array, "*batch inputs"],
    sizes: Mapping[str, int],
    fused: str,
    bias: bool = False,
) -> Sequence[Float[Array, "*batch _features"]]:
    """A `Linear` of `x` for each name; or one for all, where the parameters have it as `fused`."""
    if not parent.has_variable("params", fused):
        return [Linear(size, bias, name=name)(x) for name, size in sizes.items()]
    joined = Linear(sum(sizes.values()), bias, name=fused)(x)
    return jax.lax.split(joined, [*sizes.values()], axis=x.ndim - 1)


class SwiGLU(nn.Module):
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
    """All are 0 at t = 0, so an interval's embedding vanishes where r = t."""
    angles = t * np.geomspace(0.5, FASTEST_RADIANS, count // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles) - 1], axis=-1)
