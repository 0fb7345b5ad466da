"""Linear layers that compute in their input's type."""

import flax.linen as nn
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from unistream_jax.layers.execution import GATED
from unistream_jax.layers.row_sharding import shard_rows

_FAN_IN_UNIFORM = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


class Linear(nn.Module):
    """`zero` starts the layer at zero, which makes a residual branch the identity.

    Given the parameters `lora_a` and `lora_b`, it acts as if its kernel had their product added.
    """

    features: int
    bias: bool = False
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        start = nn.initializers.zeros if self.zero else _FAN_IN_UNIFORM
        kernel = self.param("kernel", start, (x.shape[-1], self.features))
        flat = shard_rows(x.reshape(-1, x.shape[-1]), split_features=True)
        y = flat @ kernel.astype(x.dtype)
        if self.has_variable("params", "lora_a"):
            low = flat @ self.variables["params"]["lora_a"].astype(x.dtype)
            y += low @ self.variables["params"]["lora_b"].astype(x.dtype)
        y = shard_rows(y, split_features=True).reshape(*x.shape[:-1], -1)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


class SwiGLU(nn.Module):
    hidden: int
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        gate = checkpoint_name(Linear(self.hidden, name="gate_proj")(x), GATED)
        up = checkpoint_name(Linear(self.hidden, name="up_proj")(x), GATED)
        return Linear(x.shape[-1], zero=self.zero, name="down_proj")(nn.silu(gate) * up)
