"""The base of networks that are used bound to their parameters."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PyTree


class Network(nn.Module):
    @nn.nowrap
    def with_params(self, params: PyTree) -> Self:
        return self.bind({"params": jax.tree.map(jnp.asarray, params)})
