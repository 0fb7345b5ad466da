"""The optimizer, and the train step as a pure function that `jit` and `pmap` both run."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.errors import UserError
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.term import Term
from unistream_jax.train.config import Training
from unistream_jax.train.state import Learner, TrainState, sides

Flat = dict[str, Array]
Terms = Callable[[Flat, PyTree], tuple[dict[str, Term], PyTree]]  # With auxiliary outputs.
_CHECKED = ("loss", "gradient_norm")


def learning_rate_schedule(config: Training) -> optax.Schedule:
    warmup = max(1, round(config.warmup_share * config.steps))
    peak, steps = config.learning_rate, max(config.steps - warmup, 1)
    decays = {
        "cosine": optax.cosine_decay_schedule(peak, steps, config.final_share),
        "linear": optax.linear_schedule(peak, config.final_share * peak, steps),
        "exponential": optax.exponential_decay(peak, steps, config.final_share),
    }
    rise = optax.linear_schedule(peak / warmup, peak, warmup)
    return optax.join_schedules([rise, decays[config.decay]], [warmup])


def _decays(params: dict[str, Array]) -> dict[str, bool]:
    return {name: not name.endswith(("bias", "scale")) for name in params}


def _matrices(params: dict[str, Array]) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
    """Muon takes the linear layers, stacked or not; Adam takes tables, norms and biases."""
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return {name: last_two if name.endswith("/kernel") else None for name in params}


def make_optimizer(config: Training) -> optax.GradientTransformation:
    schedule, (b1, b2) = learning_rate_schedule(config), config.betas
    if config.optimizer == "adamw":
        update = optax.adamw(schedule, b1, b2, weight_decay=config.weight_decay, mask=_decays)
    else:
        update = optax.contrib.muon(
            schedule,
            beta=b1,
            weight_decay=config.weight_decay,
            adam_b1=b1,
            adam_b2=b2,
            muon_weight_dimension_numbers=_matrices,
            consistent_rms=0.2,  # So that one learning rate suits both parts.
        )
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, update)


def weighted_loss(terms: Mapping[str, Term], weights: Mapping[str, float]) -> Float[Array, ""]:
    weighted = (weights.get(n, 1.0) * t.mean for n, t in terms.items() if weights.get(n) != 0)
    return sum(weighted, jnp.zeros(()))


def require_known_terms(
    weights: Mapping[str, float], terms: Mapping[str, Term], prefix: str = ""
) -> None:
    if unknown := sorted(weights.keys() - terms.keys()):
        known = ", ".join(terms)
        raise UserError(f"{prefix}loss_weights names '{unknown[0]}'; the terms are {known}")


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
    """Makes one update, or a GAN's two. A non-finite step changes nothing but the counters."""
    key, objective = jax.random.fold_in(key, state.step), learner.objective

    def params(changed: Flat) -> PyTree:
        return state._replace(trainable=state.trainable | changed).params

    def update(
        terms: Terms, loss_weights: Mapping[str, float], weights: Flat, moments: optax.OptState
    ) -> tuple[Flat, optax.OptState, dict[str, PyTree], PyTree]:
        with jax.named_scope("gradients"):
            gradients, (metrics, aux) = _gradients(
                terms, loss_weights, weights, batch, accumulation, axis_name
            )
        with jax.named_scope("optimizer"):
            updates, moments = optimizer.update(gradients, moments, weights)
            metrics["gradient_norm"] = optax.tree.norm(gradients)
            return optax.apply_updates(weights, updates), moments, metrics, aux

    def plain_terms(weights: Flat, part: PyTree) -> tuple[dict[str, Term], None]:
        return objective(params(weights), constants, part, key), None

    def gan_terms(generator_params: Flat, part: PyTree) -> tuple[dict[str, Term], PyTree]:
        """Updates the discriminators in the middle of the generator's forward pass."""
        assert isinstance(objective, Gan)
        fake = objective.generate(params(generator_params), part)
        detached = jax.lax.stop_gradient(fake)
        discriminator_params, moments, metrics, _ = update(
            lambda x, part: (objective.discriminator_terms(params(x), part, detached), None),
            {},
            sides(state.trainable)[1],
            state.optimizer[1],
        )
        both = params(generator_params | discriminator_params)
        terms = objective.generator_terms(both, part, fake, key)
        return terms, (discriminator_params, moments, metrics, detached)

    if isinstance(objective, Gan):
        generator_params, moments, metrics, aux = update(
            gan_terms, learner.loss_weights, sides(state.trainable)[0], state.optimizer[0]
        )
        discriminator_params, discriminator_moments, discriminator_metrics, fake = aux
        changed, moments = generator_params | discriminator_params, (moments, discriminator_moments)
        changed |= objective.upkeep(params(changed), fake, key)
        metrics |= {f"discriminators/{name}": discriminator_metrics[name] for name in _CHECKED}
    else:
        changed, moments, metrics, _ = update(
            plain_terms, learner.loss_weights, state.trainable, state.optimizer
        )
    checked = [value for name, value in metrics.items() if name.split("/")[-1] in _CHECKED]
    finite = jnp.isfinite(jnp.stack(checked)).all()
    if learner.work:
        metrics["work"] = _over_devices(jax.tree.map(jnp.float32, learner.work(batch)), axis_name)

    before = state.trainable | state.frozen
    changed, moments = optax.tree.where(
        finite, (changed, moments), ({name: before[name] for name in changed}, state.optimizer)
    )
    state = TrainState(
        step=state.step + 1,
        trainable={name: changed[name] for name in state.trainable},
        frozen={name: changed.get(name, value) for name, value in state.frozen.items()},
        optimizer=moments,
        skipped=state.skipped + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
    )
    return state, metrics | {"skipped": state.skipped, "skipped_in_a_row": state.skipped_in_a_row}


def _over_devices(tree: PyTree, axis_name: str | None) -> PyTree:
    return jax.lax.psum(tree, axis_name) if axis_name else tree


def _gradients(
    objective: Terms,
    loss_weights: Mapping[str, float],
    params: Flat,
    batch: PyTree,
    accumulation: int,
    axis_name: str | None,
) -> tuple[Flat, tuple[dict[str, PyTree], PyTree]]:
    """Returns the whole batch's gradients and the terms' means, however the batch is split."""
    counts = None
    if accumulation > 1:
        # Counts depend on masks alone, so the compiler drops the rest of this pass.
        counts = {name: term.weight for name, term in objective(params, batch)[0].items()}

    def loss_share(params: Flat, part: PyTree) -> tuple[Array, PyTree]:
        terms, aux = objective(params, part)
        require_known_terms(loss_weights, terms)
        weights = _over_devices(counts or {n: term.weight for n, term in terms.items()}, axis_name)
        terms = {name: Term(term.total, weights[name]) for name, term in terms.items()}
        loss = weighted_loss(terms, loss_weights)
        return loss, ({"loss": loss} | {name: term.mean for name, term in terms.items()}, aux)

    gradient_share = jax.grad(loss_share, has_aux=True)
    if accumulation == 1:
        gradients, (metrics, aux) = gradient_share(params, batch)
        return _over_devices(gradients, axis_name), (_over_devices(metrics, axis_name), aux)

    def add_part(total: PyTree, part: PyTree) -> tuple[PyTree, PyTree]:
        gradients, metrics = gradient_share(params, part)
        return jax.tree.map(jnp.add, total, gradients), metrics

    # Strided, so that every part takes rows from every device.
    parts = jax.tree.map(
        lambda x: x.reshape(len(x) // accumulation, accumulation, *x.shape[1:]).swapaxes(0, 1),
        batch,
    )
    gradients, metrics = jax.lax.scan(add_part, optax.tree.zeros_like(params), parts)
    return _over_devices((gradients, jax.tree.map(jnp.sum, metrics)), axis_name)
