"""Flow matching and mean flow on the path z = (1 - t) x + t noise, and their one sampler.

A velocity u(z, r, t) is the mean over the times r..t, so z - (t - r) u is the state at r.
Times have a last axis of length 1, and broadcast against z.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from unistream_jax.losses.term import Mask, Term, assert_shape, masked_term
from unistream_jax.schema import require_range

State = Float[Array, "*batch values"]
Time = Float[Array, "*#batch 1"]
Velocity = Callable[[State, Time, Time], State]  # A function of (z, r, t).
MIN_TIME = 0.05
MAX_STEPS = round(1 / MIN_TIME)


@dataclass(frozen=True)
class FlowTimes:
    """The distribution of (r, t), which are the smaller and the larger of two logit-normal draws.

    Attributes:
        mean: The mean of the logits.
        spread: The standard deviation of the logits.
        instant_share: The probability of r = t, which trains the instantaneous velocity.
        end_share: The probability of t = 1, and that of r = 0, which few-step samplers visit.
    """

    mean: float = -0.4
    spread: float = 1.0
    instant_share: float = 0.5
    end_share: float = 0.0

    def __post_init__(self) -> None:
        require_range(self, -5, 5, "mean")
        require_range(self, 0, 5, "spread")
        require_range(self, 0, 1, "instant_share", "end_share")

    def __call__(self, normal: Float[Array, "*batch 5"]) -> tuple[Time, Time]:
        """Returns (r, t), given standard normal draws."""
        assert_shape((..., 5), normal)
        pair = jnp.sort(jax.nn.sigmoid(self.mean + self.spread * normal[..., :2]))
        instant, from_noise, to_data = jnp.split(jax.scipy.special.ndtr(normal[..., 2:]), 3, -1)
        t = jnp.where(from_noise < self.end_share, 1, pair[..., 1:])
        r = jnp.where(to_data < self.end_share, 0, pair[..., :1])
        return jnp.where(instant < self.instant_share, t, r), t


def on_path(clean: State, noise: State, t: Time) -> State:
    """Returns the state at time t."""
    return (1 - t) * clean + t * noise


def towards(clean: State, z: State, t: Time) -> State:
    """Returns the velocity that a prediction of the clean data implies."""
    return (z - clean.astype(jnp.float32)) / jnp.maximum(t, MIN_TIME)


def flow_matching_loss(u: State, target: State, mask: Mask) -> Term:
    """Returns the squared error d at the constant weight (d + 0.001)^-0.5, which tames outliers."""
    assert_shape(u.shape, target)
    error = jnp.mean(jnp.square(u - jax.lax.stop_gradient(target)), axis=-1)
    return masked_term(error * jax.lax.rsqrt(jax.lax.stop_gradient(error) + 1e-3), mask)


def mean_flow_target(
    velocity: Velocity, z: State, v: State, r: Time, t: Time
) -> tuple[State, State]:
    """Returns u and its target v - (t - r) du/dt, where `v` is the velocity at (z, t)."""
    assert_shape((*({1, size} for size in z.shape[:-1]), 1), r, t)
    u, slope = jax.jvp(lambda z, t: velocity(z, r, t), (z, t), (v, jnp.ones_like(t)))
    return u, v - (t - r) * slope


def mean_flow_loss(velocity: Velocity, z: State, v: State, r: Time, t: Time, mask: Mask) -> Term:
    """Returns the flow matching loss between `velocity` and its mean-flow target."""
    return flow_matching_loss(*mean_flow_target(velocity, z, v, r, t), mask)


def sampling_times(steps: int) -> tuple[Float[np.ndarray, " steps"], Float[np.ndarray, " steps"]]:
    """Returns each step's r and t."""
    grid = np.linspace(1, 0, steps + 1, dtype=np.float32)
    return grid[1:], grid[:-1]


def sample(
    evaluate: Callable[[State, Array, Array, PyTree], tuple[State, State, PyTree]],
    noise: State,
    steps: int,
    states: PyTree = None,
) -> tuple[State, PyTree]:
    """Takes equal steps from t = 1 to 0. With an instantaneous velocity, this is Euler's method.

    `evaluate(z, r, t, state)` gives (z, u, state), where `states` has an entry for each step.
    A streaming network that looks ahead gives the earlier z that its u belongs to.
    """

    def step(z: State, inputs: PyTree) -> tuple[State, PyTree]:
        r, t, state = inputs
        z, u, state = evaluate(z, r, t, state)
        return z - (t - r) * u, state

    return jax.lax.scan(step, noise, (*sampling_times(steps), states))
