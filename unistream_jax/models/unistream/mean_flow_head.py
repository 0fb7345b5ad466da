"""The diffusion head's student, which takes a few steps along the linear path without guidance.

The cosine schedule's state a x + s noise is that path's at t = s / (a + s), times a + s.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.data.rows import ACOUSTIC_DIM
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.time_features import FASTEST_RADIANS, time_features
from unistream_jax.losses.mean_flow import State, Time, towards
from unistream_jax.models.unistream.config import HeadConfig
from unistream_jax.models.unistream.diffusion import TIMES, schedule_at
from unistream_jax.models.unistream.diffusion_head import DiffusionHead, Modulations

_INTERVAL_FEATURES = 32


@dataclass(frozen=True)
class MeanFlowHeadConfig:
    head: HeadConfig
    backbone_width: int

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        z, hidden, t = (jnp.ones((1, n)) for n in (ACOUSTIC_DIM, self.backbone_width, 1))
        return MeanFlowHead(self.head).init(key, z, hidden, t, t, method="velocity")["params"]


def linear_velocity(head: DiffusionHead, z: State, t: Time, modulations: Modulations) -> State:
    """A bound head's prediction, as a velocity on the linear path."""
    a, s, _ = schedule_at(t)
    noisy = (a + s) * z
    output = head.denoise(noisy, modulations).astype(jnp.float32)
    return towards(a * noisy - s * output if head.config.prediction == "velocity" else output, z, t)


class MeanFlowHead(DiffusionHead):
    """It starts from its teacher's weights, but sees only the slow features of time."""

    def setup(self) -> None:
        super().setup()
        self.interval = Linear(self.config.width, zero=True)

    def interval_modulations(
        self, hidden: Float[Array, "*#batch width"], r: Time, t: Time
    ) -> Modulations:
        time = self.embed_time(schedule_at(t)[2][..., 0], hidden.dtype, FASTEST_RADIANS / TIMES)
        interval = self.interval(time_features(t - r, _INTERVAL_FEATURES).astype(hidden.dtype))
        return self.modulate(hidden, time + interval)

    def velocity(self, z: State, hidden: Float[Array, "*#batch width"], r: Time, t: Time) -> State:
        return linear_velocity(self, z, t, self.interval_modulations(hidden, r, t))
