"""How modules hold their parameters."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

HEAD_PREFIX = "head."  # Of a custom head's name among a model's parts and parameters.


def parameter(
    module: nn.Module, name: str, init: nn.initializers.Initializer, shape: tuple[int, ...]
) -> Array:
    """The same as `module.param`, which traces `init` at every use just to learn the shape.

    That takes an eighth of the time to trace a train step.
    """
    if module.has_variable("params", name) and not module.is_initializing():
        value: Array = module.get_variable("params", name)
        if value.shape == shape:
            return value
    return module.param(name, init, shape)


class Network(nn.Module):
    """A module that is used bound to its parameters."""

    @nn.nowrap
    def with_params(self, params: PyTree, record: bool = False) -> Self:
        """Binds the parameters. With `record`, a transformer keeps its layers' outputs."""
        variables = {"params": jax.tree.map(jnp.asarray, params)}
        return self.bind(variables, mutable=["states"] if record else False)


class Head(Network):
    """The base of a custom head: a Flax module that trains with a model and is stored with it.

    Register a subclass with `register_part`. Its fields must be JSON values.

    Attributes:
        width: The size of its input's last axis.
    """

    width: int

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights. Override this for other inputs than hidden states."""
        return self.init(key, jnp.zeros((1, 1, self.width))).get("params", {})
