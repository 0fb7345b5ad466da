"""What a stage hands to the trainer, and the state that the trainer keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from unistream_jax.errors import UserError
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.term import Term
from unistream_jax.losses.work import Work

Objective = Callable[[PyTree, PyTree, PyTree, PRNGKeyArray], dict[str, Term]]


@dataclass(frozen=True)
class Learner:
    """A model and its losses, as far as the trainer knows them.

    Attributes:
        init: A function from a PRNG key to fresh parameters.
        objective: A function from `(params, constants, batch, key)` to named loss terms.
        loss_weights: The loss is the weighted sum of the terms' means. A term has weight 1 unless
            it is named here, and weight 0 only logs it.
        warm_start: Parameters that replace all or part of `init`'s result.
        constants: Arrays with no gradient and no place in a checkpoint, such as teachers.
        frozen: Tells from a name, such as "backbone/norm/scale", that a parameter does not train.
        work: Measures a batch, for the throughput metrics.
        couples_rows: Whether a row's loss depends on other rows, so that a batch cannot be split.
    """

    init: Callable[[PRNGKeyArray], PyTree]
    objective: Objective
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    warm_start: PyTree = field(default_factory=dict)
    constants: PyTree = field(default_factory=dict)
    frozen: Callable[[str], bool] = lambda name: False
    work: Callable[[PyTree], Work] | None = None
    couples_rows: bool = False


class TrainState(NamedTuple):
    """What a checkpoint holds. Parameters are flat, and frozen ones have no optimizer state."""

    step: Int[Array, ""]
    trainable: dict[str, Array]
    frozen: dict[str, Array]
    optimizer: optax.OptState
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]

    @property
    def params(self) -> PyTree:
        return unflatten_dict(self.trainable | self.frozen, sep="/")


def sides(trainable: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """Splits a GAN's parameters into the generator's and the discriminators'."""
    discriminators = {n: x for n, x in trainable.items() if n.startswith("discriminators/")}
    return {n: x for n, x in trainable.items() if n not in discriminators}, discriminators


def initial_state(
    learner: Learner, optimizer: optax.GradientTransformation, key: PRNGKeyArray, warm_start: PyTree
) -> TrainState:
    params = flatten_dict(learner.init(key), sep="/")
    for name, value in flatten_dict(warm_start, sep="/").items():
        if name not in params or params[name].shape != value.shape:
            raise ValueError(f"the starting weights' {name} {value.shape} does not fit the model")
        params[name] = value.astype(params[name].dtype)
    frozen = {name: value for name, value in params.items() if learner.frozen(name)}
    trainable = {name: value for name, value in params.items() if name not in frozen}
    zero = jnp.zeros((), jnp.int32)
    if isinstance(learner.objective, Gan):
        moments = tuple(map(optimizer.init, sides(trainable)))
    elif sides(trainable)[1]:  # They would learn to agree with the generator.
        raise UserError(
            "a stage with discriminators needs a `Gan` as its objective; subclass its own"
        )
    else:
        moments = optimizer.init(trainable)
    return TrainState(zero, trainable, frozen, moments, zero, zero)
