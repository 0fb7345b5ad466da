"""Adds losses of your own to any stage that learns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from jaxtyping import PyTree

from unistream_jax.errors import UserError
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.term import Term
from unistream_jax.recipes.model_stage import LearningStage
from unistream_jax.train.state import Learner, Objective

Loss = Callable[[Any, PyTree, PyTree], Term]  # Of (the stage's objective, params, batch).


def with_terms(stage: Any, **terms: Loss) -> Any:
    """The stage with these terms too, each at weight 1 unless its `loss_weights` names it."""
    if not isinstance(stage, LearningStage):
        raise UserError(f"the stage '{stage.name}' trains nothing, so it takes no loss")

    @dataclass(frozen=True, kw_only=True)
    class Extended(type(stage)):  # type: ignore[misc]
        extra_terms: tuple[str, ...]

        def learner(self, *arguments: Any) -> Learner:
            base = super().learner(*arguments)
            return replace(base, objective=_extended(base.objective, terms))

    own = {field.name: getattr(stage, field.name) for field in fields(stage)}
    return Extended(**own | {"extra_terms": (*own.get("extra_terms", ()), *terms)})


def _extended(base: Any, terms: Mapping[str, Loss]) -> Objective:
    """A subclass of the objective, so that its attributes, and a GAN's two updates, remain."""
    method = "generator_terms" if isinstance(base, Gan) else "__call__"

    def extended(self: Any, params: PyTree, *rest: PyTree) -> dict[str, Term]:
        batch = rest[0] if isinstance(base, Gan) else rest[1]
        extra = {name: loss(base, params, batch) for name, loss in terms.items()}
        return getattr(base, method)(params, *rest) | extra

    return type(type(base).__name__, (type(base),), {method: extended})(**vars(base))
