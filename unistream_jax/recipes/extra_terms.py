"""Adds custom losses, and heads that they train, to any stage that learns."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
from jaxtyping import PRNGKeyArray, PyTree

from unistream_jax import schema
from unistream_jax.errors import UserError
from unistream_jax.layers.network import HEAD_PREFIX, Head
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.objective import Forward, Objective
from unistream_jax.losses.term import Term
from unistream_jax.recipes.experiment import Run
from unistream_jax.recipes.model_stage import Finish, LearningStage
from unistream_jax.registry import part_type
from unistream_jax.train.state import Learner
from unistream_jax.weights.model_folder import ModelFolder

Loss = Callable[..., Term]  # Of (objective, params, batch), and of `forward` if it takes that.
_KEY = 0x10551  # Sets the custom losses' key apart from the objectives' small numbers.


def with_terms[S](stage: S, heads: Mapping[str, Head] = {}, **terms: Loss) -> S:
    """Returns the stage with these terms too, each at weight 1 unless its `loss_weights` names it.

    Args:
        stage: A stage of any system that trains.
        heads: Networks that the terms own. They train with the model and are stored with it.
        **terms: Functions `loss(objective, params, batch, forward)` that return a `Term`.
            `forward` is the step's `Forward`, and may be left out.
    """
    if not isinstance(stage, LearningStage):
        raise UserError(f"the stage '{stage.name}' trains nothing, so it takes no loss")  # type: ignore[attr-defined]
    for name, head in heads.items():
        if not (name.isidentifier() and isinstance(head, Head)):
            raise UserError(f"heads maps single words to instances of `Head`, unlike '{name}'")
    parts = {HEAD_PREFIX + name: head for name, head in heads.items()}

    @dataclass(frozen=True, kw_only=True)
    class Extended(type(stage)):  # type: ignore[misc]
        extra_terms: tuple[str, ...]
        extra_heads: dict[str, Any] = field(default_factory=dict)

        def starting_point(self, run: Run) -> ModelFolder:
            start = super().starting_point(run).without(*parts).with_parts(**parts)
            return replace(start, params=start.params | _trained_heads(run, self, parts))

        def learner(self, run: Run, start: ModelFolder) -> Learner:
            base = super().learner(run, start.without(*parts))
            return replace(
                base,
                init=lambda key: {**base.init(key), **init_heads(heads, key)},
                objective=extended_objective(base.objective, terms, heads),
                warm_start={
                    **base.warm_start,
                    **{n: start.params[n] for n in parts if n in start.params},
                },
            )

        def adapted(self, learner: Learner, start: ModelFolder) -> tuple[Learner, Finish]:
            learner, finish = super().adapted(learner, start.without(*parts))
            return learner, lambda params: {
                **finish({name: x for name, x in params.items() if name not in parts}),
                **{name: params[name] for name in parts if name in params},
            }

    own = {each.name: getattr(stage, each.name) for each in fields(stage)}
    described = {name: [part_type(head), schema.to_json(head)] for name, head in heads.items()}
    own["extra_terms"] = (*own.get("extra_terms", ()), *terms)
    own["extra_heads"] = own.get("extra_heads", {}) | described
    return Extended(**own)


def init_heads(heads: Mapping[str, Head], key: PRNGKeyArray) -> dict[str, PyTree]:
    """Returns the heads' fresh weights, under their names among a stage's parameters."""
    keys = jax.random.split(jax.random.fold_in(key, _KEY), len(heads))
    return {
        HEAD_PREFIX + name: heads[name].init_params(k) for name, k in zip(heads, keys, strict=True)
    }


def _trained_heads(run: Run, stage: LearningStage, parts: Mapping[str, Head]) -> dict[str, PyTree]:
    """A head goes on from the same head of the stage that this one starts from."""
    if not (parts and (start := getattr(stage, "start", None))):
        return {}
    earlier = run.model(start)
    return {n: earlier.params[n] for n, head in parts.items() if earlier.parts.get(n) == head}


def extended_objective(base: Any, terms: Mapping[str, Loss], heads: Mapping[str, Head] = {}) -> Any:
    """Returns a subclass of the objective, so that its attributes and a GAN's updates remain."""
    takes_forward = {n: "forward" in inspect.signature(f).parameters for n, f in terms.items()}

    def with_heads(forward: Forward, params: PyTree) -> Forward:
        bound = {n: x.with_params(params.get(HEAD_PREFIX + n, {})) for n, x in heads.items()}
        return replace(forward, heads={**forward.heads, **bound})

    def completed(
        own: dict[str, Term], forward: Forward, params: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[dict[str, Term], Forward]:
        if taken := own.keys() & terms.keys():
            raise UserError(f"the stage already has a term '{min(taken)}'; choose another name")
        forward = replace(with_heads(forward, params), key=jax.random.fold_in(key, _KEY))
        for name, loss in terms.items():
            term = loss(
                base, params, batch, **({"forward": forward} if takes_forward[name] else {})
            )
            if not isinstance(term, Term):
                raise UserError(f"the loss '{name}' must return a `Term`, as `masked_term` does")
            own = own | {name: term}
        return own, forward

    def generator_terms(
        _: Any, params: PyTree, batch: PyTree, fake: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]:
        own = base.generator_terms(params, batch, fake, key)
        return completed(own, base.forward(params, batch, fake), params, batch, key)[0]

    def generator_forward(_: Any, params: PyTree, batch: PyTree, fake: PyTree) -> Forward:
        return with_heads(base.forward(params, batch, fake), params)

    def forward(
        _: Any, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray, record: bool
    ) -> tuple[dict[str, Term], Forward]:
        record, own, shown = record or any(takes_forward.values()), None, Forward()
        if isinstance(base, Objective):
            own, shown = base.forward(params, constants, batch, key, record)
        if own is None or type(base).__call__ is not Objective.__call__:  # A user's own terms.
            own = base(params, constants, batch, key)
        return completed(own, shown, params, batch, key)

    methods: dict[str, Any] = {"forward": forward, "__call__": Objective.__call__}
    if isinstance(base, Gan):
        methods = {"generator_terms": generator_terms, "forward": generator_forward}
    parent = type(base) if isinstance(base, Gan | Objective) else Objective
    extended: Any = object.__new__(type(parent.__name__, (parent,), methods))
    vars(extended).update(getattr(base, "__dict__", {}))
    return extended
