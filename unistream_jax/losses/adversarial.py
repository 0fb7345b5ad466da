"""A GAN's objective, and its losses, each summed over sub-discriminators."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.losses.objective import Forward
from unistream_jax.losses.term import Term, row_means

# For each sub-discriminator, every layer's output. The last of them is its scores.
DiscriminatorOutputs = Sequence[Sequence[Float[Array, "rows ..."]]]


class Gan(abc.ABC):
    """An objective with two updates a step: first the parameters under `discriminators`, then
    the rest. Both see the same output of `generate`, which runs once.
    """

    @abc.abstractmethod
    def generate(self, params: PyTree, batch: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def discriminator_terms(
        self, params: PyTree, batch: PyTree, made: PyTree
    ) -> dict[str, Term]: ...

    @abc.abstractmethod
    def generator_terms(
        self, params: PyTree, batch: PyTree, made: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]: ...

    def forward(self, params: PyTree, batch: PyTree, made: PyTree) -> Forward:
        """Describes the result of `generate` for custom losses."""
        return Forward(outputs={"generated": made})

    def upkeep(self, params: PyTree, made: PyTree, key: PRNGKeyArray) -> dict[str, Array]:
        """New values by flat name, after both updates, for what no gradient trains."""
        return {}

    def __call__(
        self, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]:
        return self.generator_terms(params, batch, self.generate(params, batch), key)


def discriminator_loss(real: DiscriminatorOutputs, fake: DiscriminatorOutputs) -> Term:
    misses = [1 - layers[-1] for layers in real] + [layers[-1] for layers in fake]
    return row_means(*map(jnp.square, misses))


def generator_loss(fake: DiscriminatorOutputs) -> Term:
    return row_means(*(jnp.square(1 - layers[-1]) for layers in fake))


def feature_matching(real: DiscriminatorOutputs, fake: DiscriminatorOutputs) -> Term:
    differences = jax.tree.map(lambda a, b: jnp.abs(a - b), jax.lax.stop_gradient(real), fake)
    return row_means(*jax.tree.leaves(differences))
