"""Optimisers over a flat dictionary of parameters."""

import optax
from jaxtyping import Array

from unistream_jax.train.config import Training


def learning_rate_schedule(config: Training) -> optax.Schedule:
    warmup = max(1, round(config.warmup_share * config.steps))
    peak = config.learning_rate
    return optax.warmup_cosine_decay_schedule(
        peak / warmup, peak, warmup, max(config.steps, warmup + 1), end_value=0.01 * peak
    )


def _decays(params: dict[str, Array]) -> dict[str, bool]:
    return {name: not name.endswith(("bias", "scale")) for name in params}


def _matrices(params: dict[str, Array]) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
    """Muon takes the linear layers, stacked or not; Adam takes tables, norms and biases."""
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return {name: last_two if name.endswith("/kernel") else None for name in params}


def make_optimizer(config: Training) -> optax.GradientTransformation:
    schedule = learning_rate_schedule(config)
    if config.optimizer == "adamw":
        update = optax.adamw(schedule, 0.9, 0.95, weight_decay=config.weight_decay, mask=_decays)
    else:
        update = optax.contrib.muon(
            schedule,
            beta=0.9,
            weight_decay=config.weight_decay,
            adam_b2=0.95,
            muon_weight_dimension_numbers=_matrices,
            consistent_rms=0.2,  # So that one learning rate suits both parts.
        )
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), update)
