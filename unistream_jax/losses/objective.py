"""What an objective gives the trainer, and what it shows to a custom loss."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.losses.term import Term


@dataclass(frozen=True)
class Forward:
    """One forward pass of a model, in the same form for every system.

    Attributes:
        outputs: What the model computed, by name.
        hidden_states: Every layer's output in order, by task or network.
        model: The network, bound to its weights, for a further pass.
        teachers: Each teacher's pass over the same batch, by name. Teachers get no gradient.
        heads: The stage's custom heads by name, bound to their weights.
        key: A PRNG key that is new at each step, and that no built-in loss uses.
    """

    outputs: Mapping[str, PyTree] = field(default_factory=dict)
    hidden_states: Mapping[str, Sequence[Float[Array, "batch length width"]]] = field(
        default_factory=dict
    )
    model: Any = None
    teachers: Mapping[str, "Forward"] = field(default_factory=dict)
    heads: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    key: Any = None


class Objective(abc.ABC):
    """A stage's loss, as named terms. The trainer also takes a plain function like `__call__`."""

    @abc.abstractmethod
    def forward(
        self, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray, record: bool
    ) -> tuple[dict[str, Term], Forward]:
        """Returns the terms and the pass behind them. Without `record`, it may omit the states."""

    def __call__(
        self, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]:
        return self.forward(params, constants, batch, key, record=False)[0]
