"""The cosine noise schedule and its DPM-Solver++ sampler, both in fp32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from unistream_jax.unistream.model import Prediction

TIMES = 1000
_OFFSET = 0.008


def _signal_variance() -> Float[np.ndarray, " times"]:
    curve = np.cos(np.pi / 2 * (np.arange(TIMES + 1) / TIMES + _OFFSET) / (1 + _OFFSET)) ** 2
    return np.cumprod(1 - np.minimum(1 - curve[1:] / curve[:-1], 0.999))


SIGNAL = np.sqrt(_signal_variance()).astype(np.float32)
NOISE = np.sqrt(1 - _signal_variance()).astype(np.float32)


def schedule_at(t: Float[Array, "*batch"]) -> tuple[Array, Array, Array]:
    """Returns the signal a, the noise s and the time step at which s / (a + s) is `t`."""
    norm = jnp.hypot(1 - t, t)
    a, s = (1 - t) / norm, t / norm
    angle = jnp.arccos(a * float(np.cos(np.pi / 2 * _OFFSET / (1 + _OFFSET))))
    return a, s, (angle * 2 / np.pi * (1 + _OFFSET) - _OFFSET) * TIMES - 1


def add_noise(
    clean: Float[Array, "*#batch latent"],
    noise: Float[Array, "*batch latent"],
    times: Int[Array, "*batch"],
    prediction: Prediction,
) -> tuple[Float[Array, "*batch latent"], Float[Array, "*#batch latent"]]:
    """Returns the noisy latent, and what the head should predict from it."""
    a, s = jnp.asarray(SIGNAL)[times, None], jnp.asarray(NOISE)[times, None]
    return a * clean + s * noise, a * noise - s * clean if prediction == "velocity" else clean


def solver_times(steps: int) -> Int[np.ndarray, " steps"]:
    """Returns the time steps at which the solver evaluates the head, from the noisiest down."""
    return np.linspace(0, TIMES - 1, steps + 1).round()[:0:-1].astype(np.int32)


def solve(
    predict: Callable[[Array, PyTree], Array],
    start: Float[Array, "*batch latent"],
    conditions: PyTree,
    steps: int,
    prediction: Prediction,
    unroll: bool = False,
) -> Float[Array, "*batch latent"]:
    """Runs second-order multistep DPM-Solver++. `conditions` has one entry per solver time."""
    times = solver_times(steps)
    a, s = SIGNAL[times].astype(np.float64), NOISE[times].astype(np.float64)
    h = np.diff(np.log(a / s))
    # The last step's update is never used: the result is its estimate of the clean latent.
    keep = np.append(s[1:] / s[:-1], 0)
    gain = np.append(-a[1:] * np.expm1(-h), 0)
    extrapolate = np.concatenate([[0], h[1:] / (2 * h[:-1]), [0]])[:steps]
    table = np.stack([a, s, keep, gain, extrapolate], axis=1).astype(np.float32)

    def step(carry: tuple[Array, Array], inputs: PyTree) -> tuple[tuple[Array, Array], None]:
        x, previous = carry
        (a, s, keep, gain, extrapolate), condition = inputs
        output = predict(x, condition).astype(jnp.float32)
        clean = a * x - s * output if prediction == "velocity" else output
        return (keep * x + gain * (clean + extrapolate * (clean - previous)), clean), None

    (_, clean), _ = jax.lax.scan(
        step, (start, jnp.zeros_like(start)), (table, conditions), unroll=unroll
    )
    return clean
