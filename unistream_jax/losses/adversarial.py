"""The objective of a GAN, and HiFi-GAN's losses for waveforms or log-mel frames."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import MEL_BINS, Speech, ln_mel
from unistream_jax.layers.discriminators import DiscriminatorOutputs, Discriminators
from unistream_jax.layers.sharding import on_own_rows
from unistream_jax.losses.codec import mel_loss
from unistream_jax.losses.objective import Forward
from unistream_jax.losses.term import Term, assert_shape, row_means

GAN_WEIGHTS = {"mel": 45.0, "feature_matching": 2.0}  # HiFi-GAN's. Other terms have weight 1.
MEL_SIZES = {"mel": (1024, 240), "mel_512": (512, 120), "mel_256": (256, 60)}  # (window, hop)


class Gan(abc.ABC):
    """An objective with two updates a step.

    The parameters under `discriminators` are updated first, and then the generator's, which are
    all others. Both updates see the same `fake`, so `generate` runs once.
    """

    @abc.abstractmethod
    def generate(self, params: PyTree, batch: PyTree) -> PyTree:
        """Runs the generator. The other methods get its result as `fake`."""

    @abc.abstractmethod
    def discriminator_terms(self, params: PyTree, batch: PyTree, fake: PyTree) -> dict[str, Term]:
        """Returns the terms that train the discriminators."""

    @abc.abstractmethod
    def generator_terms(
        self, params: PyTree, batch: PyTree, fake: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]:
        """Returns the terms that train the generator."""

    def forward(self, params: PyTree, batch: PyTree, fake: PyTree) -> Forward:
        """Describes the result of `generate` for custom losses."""
        return Forward(outputs={"fake": fake})

    def upkeep(self, params: PyTree, fake: PyTree, key: PRNGKeyArray) -> dict[str, Array]:
        """Returns new values, by flat name, for parameters that no gradient trains."""
        return {}

    def __call__(
        self, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]:
        return self.generator_terms(params, batch, self.generate(params, batch), key)


def discriminator_loss(real: DiscriminatorOutputs, fake: DiscriminatorOutputs) -> Term:
    """Returns the discriminators' least-squares loss, summed over sub-discriminators."""
    errors = [1 - layers[-1] for layers in real] + [layers[-1] for layers in fake]
    return row_means(*map(jnp.square, errors))


def generator_loss(fake: DiscriminatorOutputs) -> Term:
    """Returns the generator's least-squares loss, summed over sub-discriminators."""
    return row_means(*(jnp.square(1 - layers[-1]) for layers in fake))


def feature_matching(real: DiscriminatorOutputs, fake: DiscriminatorOutputs) -> Term:
    """Returns the L1 distance between real and fake features, summed over all layers."""
    jax.tree.map(lambda a, b: assert_shape(a.shape, b), real, fake)
    differences = jax.tree.map(lambda a, b: jnp.abs(a - b), jax.lax.stop_gradient(real), fake)
    return row_means(*jax.tree.leaves(differences))


def loss_mel(speech: Speech, name: str = "mel") -> Float[Array, "rows _ bins"]:
    """Returns mel frames in natural-log units, so that one weight suits both kinds of speech."""
    if speech.shape[-1] == MEL_BINS:
        return 2 * speech
    return on_own_rows(lambda x: ln_mel(x, *MEL_SIZES[name]), speech.reshape(len(speech), -1))


@dataclass(frozen=True)
class GanLosses:
    """The terms that compare real and fake speech. `params` are always the discriminators'."""

    config: Discriminators
    dtype: Any = jnp.float32

    def discriminator_terms(self, params: PyTree, real: Speech, fake: Speech) -> dict[str, Term]:
        """Returns the term `least_squares`."""
        # One pass serves both. They are interleaved, so that each device keeps its own rows.
        both = jnp.stack([real, fake], axis=1).reshape(-1, *real.shape[1:])
        scores = [layers[-1:] for layers in self._discriminate(params, both)]
        halves = (jax.tree.map(lambda x, first=first: x[first::2], scores) for first in (0, 1))
        return {"least_squares": discriminator_loss(*halves)}

    def generator_terms(self, params: PyTree, real: Speech, fake: Speech) -> dict[str, Term]:
        """Returns the mel terms, `adversarial` and `feature_matching`."""
        on_real, on_fake = self._discriminate(params, real), self._discriminate(params, fake)
        names = MEL_SIZES if self.config.kind == "waveform" else ["mel"]
        return {name: mel_loss(loss_mel(fake, name), loss_mel(real, name)) for name in names} | {
            "adversarial": generator_loss(on_fake),
            "feature_matching": feature_matching(on_real, on_fake),
        }

    @functools.partial(jax.jit, static_argnums=0)  # It is traced once for a step's three calls.
    def _discriminate(self, params: PyTree, speech: Speech) -> Any:
        return self.config.module().apply({"params": params}, speech.astype(self.dtype))
