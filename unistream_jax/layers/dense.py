"""Linear layers that compute in their input's type."""

import flax.linen as nn
from jaxtyping import Array, Float

_FAN_IN_UNIFORM = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


class Linear(nn.Module):
    """`zero` starts the layer at zero, which makes a residual branch the identity."""

    features: int
    bias: bool = False
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        start = nn.initializers.zeros if self.zero else _FAN_IN_UNIFORM
        kernel = self.param("kernel", start, (x.shape[-1], self.features))
        y = (x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype)).reshape(*x.shape[:-1], -1)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


class SwiGLU(nn.Module):
    hidden: int
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        gate = nn.silu(Linear(self.hidden, name="gate_proj")(x))
        hidden = gate * Linear(self.hidden, name="up_proj")(x)
        return Linear(x.shape[-1], zero=self.zero, name="down_proj")(hidden)
