"""Optimisers over a flat dictionary of parameters."""

import optax
from jaxtyping import Array

from unistream_jax.train.config import Training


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
