"""The train step, as a pure function. `jit` and `pmap` both run this one."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.errors import UserError
from unistream_jax.losses.term import Term
from unistream_jax.train.state import Learner, TrainState


def weighted_loss(terms: Mapping[str, Term], weights: Mapping[str, float]) -> Float[Array, ""]:
    weighted = (weights.get(n, 1.0) * t.mean for n, t in terms.items() if weights.get(n) != 0)
    return sum(weighted, jnp.zeros(()))


def train_step(
    state: TrainState,
    constants: PyTree,
    batch: PyTree,
    *,
    learner: Learner,
    optimizer: optax.GradientTransformation,
    key: PRNGKeyArray,
    accumulation: int = 1,
    axis_name: str | None = None,
) -> tuple[TrainState, dict[str, PyTree]]:
    """One update. A non-finite one changes nothing but the counters."""
    key = jax.random.fold_in(key, state.step)

    def over_devices(tree: PyTree) -> PyTree:
        return jax.lax.psum(tree, axis_name) if axis_name else tree

    def objective(trainable: dict[str, Array], part: PyTree) -> dict[str, Term]:
        return learner.objective(state._replace(trainable=trainable).params, constants, part, key)

    counts = None
    if accumulation > 1:
        # Counts depend on masks alone, so the compiler drops the rest of this pass.
        counts = {name: term.weight for name, term in objective(state.trainable, batch).items()}

    def loss_share(trainable: dict[str, Array], part: PyTree) -> tuple[Array, dict[str, PyTree]]:
        terms = objective(trainable, part)
        for name, weight in learner.loss_weights.items():
            if weight and name not in terms:
                raise UserError(f"loss_weights names '{name}'; the terms are {', '.join(terms)}")
        weights = over_devices(counts or {name: term.weight for name, term in terms.items()})
        terms = {name: Term(term.total, weights[name]) for name, term in terms.items()}
        loss = weighted_loss(terms, learner.loss_weights)
        return loss, {"loss": loss} | {name: term.mean for name, term in terms.items()}

    gradient_share = jax.grad(loss_share, has_aux=True)
    if accumulation == 1:
        gradients, metrics = gradient_share(state.trainable, batch)
    else:

        def add_part(total: PyTree, part: PyTree) -> tuple[PyTree, PyTree]:
            gradients, metrics = gradient_share(state.trainable, part)
            return jax.tree.map(jnp.add, total, gradients), metrics

        # Strided, so that every part takes rows from every device.
        parts = jax.tree.map(
            lambda x: x.reshape(len(x) // accumulation, accumulation, *x.shape[1:]).swapaxes(0, 1),
            batch,
        )
        gradients, metrics = jax.lax.scan(add_part, optax.tree.zeros_like(state.trainable), parts)
        metrics = jax.tree.map(jnp.sum, metrics)
    if learner.work:
        metrics["work"] = jax.tree.map(jnp.float32, learner.work(batch))
    gradients, metrics = over_devices((gradients, metrics))

    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.trainable)
    updated = optax.apply_updates(state.trainable, updates), optimizer_state
    trainable, optimizer_state = optax.tree.where(
        finite, updated, (state.trainable, state.optimizer)
    )
    state = state._replace(
        step=state.step + 1,
        trainable=trainable,
        optimizer=optimizer_state,
        skipped=state.skipped + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
    )
    counters = {"skipped": state.skipped, "skipped_in_a_row": state.skipped_in_a_row}
    return state, metrics | counters | {"gradient_norm": norm}
