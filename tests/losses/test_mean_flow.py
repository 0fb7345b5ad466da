import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from unistream_jax.layers.dense import time_features
from unistream_jax.losses import mean_flow

MODES = 2 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], "f")
SPREAD = 0.15


def network(params, z, r, t):
    x = jnp.concatenate([z, time_features(t, 8), time_features(t - r, 8)], axis=-1)
    for weights, bias in params[:-1]:
        x = jax.nn.silu(x @ weights + bias)
    return mean_flow.towards(x @ params[-1][0], z, t)


def start(rng):
    shapes = (18, 64), (64, 64), (64, 2)
    return [(rng.normal(0, n**-0.5, (n, m)).astype("f"), np.zeros(m, "f")) for n, m in shapes]


def exact_teacher(z, r, t):
    """The instantaneous velocity of the mixture, in closed form."""
    variance = (1 - t) ** 2 * SPREAD**2 + t**2
    offsets = z[:, None] - (1 - t)[..., None] * MODES
    shares = jax.nn.softmax(-(offsets**2).sum(-1) / (2 * variance))[..., None]
    clean = MODES + ((1 - t) * SPREAD**2 / variance)[..., None] * offsets
    return mean_flow.towards((shares * clean).sum(axis=1), z, t)


def test_the_two_step_student_is_nearer_a_mixture_than_its_teacher_in_two_steps():
    rng, times = np.random.default_rng(0), mean_flow.FlowTimes(0.4, end_share=0.3)
    optimizer, params = optax.adam(optax.cosine_decay_schedule(1e-2, 1200)), start(rng)

    def loss(params, normal):
        clean = jnp.sign(normal[:, :2]) * 2 + SPREAD * normal[:, 2:4]
        r, t = times(normal[:, 6:])
        z, mask = mean_flow.on_path(clean, normal[:, 4:6], t), jnp.ones(len(normal), bool)
        v = exact_teacher(z, t, t)
        return mean_flow.mean_flow_loss(lambda *x: network(params, *x), z, v, r, t, mask).mean

    def step(carry, normal):
        updates, moments = optimizer.update(jax.grad(loss)(carry[0], normal), carry[1])
        return (optax.apply_updates(carry[0], updates), moments), None

    draws = rng.normal(size=(1200, 128, 11)).astype("f")
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), draws)

    def distance(velocity, steps):
        """Wasserstein's, along each axis: all samples on one mode would not pass."""

        def evaluate(z, r, t, _):
            return z, velocity(z, jnp.full((2000, 1), r), jnp.full((2000, 1), t)), None

        made = mean_flow.sample(evaluate, rng.normal(size=(2000, 2)).astype("f"), steps)[0]
        real = np.tile(MODES, (500, 1)) + SPREAD * rng.normal(size=(2000, 2))
        return np.abs(np.sort(made, axis=0) - np.sort(real, axis=0)).mean()

    student = distance(lambda *x: network(params, *x), 2)
    assert student < 0.6 * distance(exact_teacher, 2) and distance(exact_teacher, 20) < 0.15


def test_with_r_equal_to_t_the_loss_is_flow_matching():
    rng = np.random.default_rng(0)
    params, (z, v), t = start(rng), rng.normal(size=(2, 9, 2)), rng.uniform(size=(9, 1))
    mask = np.arange(9) < 7
    found = mean_flow.mean_flow_loss(lambda *x: network(params, *x), z, v, t, t, mask)
    wanted = mean_flow.flow_matching_loss(network(params, z, t, t), v, mask)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_times_are_ordered_and_have_their_shares():
    r, t = mean_flow.FlowTimes(end_share=0.2)(np.random.default_rng(0).normal(size=(9999, 5)))
    assert (r >= 0).all() and (r <= t).all() and (t <= 1).all()
    np.testing.assert_allclose(
        [(r == t).mean(), (t == 1).mean(), (r == 0).mean()], [0.5, 0.2, 0.1], atol=0.02
    )


def test_the_linear_path_meets_the_cosine_schedule_at_each_of_its_steps():
    cosine = pytest.importorskip("unistream_jax.unistream.diffusion")
    a, s, steps = cosine.schedule_at(cosine.NOISE / (cosine.SIGNAL + cosine.NOISE))
    np.testing.assert_allclose([a, s], [cosine.SIGNAL, cosine.NOISE], atol=1e-5)
    np.testing.assert_allclose(steps, np.arange(1000), atol=0.05)
