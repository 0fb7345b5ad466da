"""The mean-flow student of the diffusion head. `objective.HeadDistillation` trains it.

The student works on the linear path z = (1 - t) x + t noise. The cosine schedule's state
a x + s noise is that path's at t = s / (a + s), times a + s.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.layers.dense import FASTEST_RADIANS, Linear, time_features
from unistream_jax.losses.mean_flow import State, Time, towards
from unistream_jax.registry import register_part
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM
from unistream_jax.unistream.diffusion import TIMES, schedule_at
from unistream_jax.unistream.model import DiffusionHead, HeadConfig, Modulations

_INTERVAL_FEATURES = 32


@register_part("unistream/mean_flow_head")
@dataclass(frozen=True)
class MeanFlowHeadConfig:
    """The student's architecture: its teacher's head, and the width of the states it reads."""

    head: HeadConfig
    backbone_width: int

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        z, hidden, t = (jnp.ones((1, n)) for n in (ACOUSTIC_DIM, self.backbone_width, 1))
        return MeanFlowHead(self.head).init(key, z, hidden, t, t, method="velocity")["params"]


def linear_velocity(head: DiffusionHead, z: State, t: Time, modulations: Modulations) -> State:
    """Returns a bound head's prediction as a velocity on the linear path."""
    a, s, _ = schedule_at(t)
    noisy = (a + s) * z
    output = head.denoise(noisy, modulations).astype(jnp.float32)
    return towards(a * noisy - s * output if head.config.prediction == "velocity" else output, z, t)


class MeanFlowHead(DiffusionHead):
    """The student, which starts from its teacher's weights but sees only slow time features."""

    def setup(self) -> None:
        super().setup()
        self.interval = Linear(self.config.width, zero=True)

    def interval_modulations(
        self, hidden: Float[Array, "*#batch width"], r: Time, t: Time
    ) -> Modulations:
        """Returns the modulations for the interval from `r` to `t`."""
        time = self.embed_time(schedule_at(t)[2][..., 0], hidden.dtype, FASTEST_RADIANS / TIMES)
        interval = self.interval(time_features(t - r, _INTERVAL_FEATURES).astype(hidden.dtype))
        return self.modulate(hidden, time + interval)

    def velocity(self, z: State, hidden: Float[Array, "*#batch width"], r: Time, t: Time) -> State:
        """Returns the mean velocity over the interval from `r` to `t`."""
        return linear_velocity(self, z, t, self.interval_modulations(hidden, r, t))
