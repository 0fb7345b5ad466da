"""The mean-flow student of the diffusion head, and its distillation objective.

The cosine schedule's state a x + s noise is that path's at t = s / (a + s), times a + s.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.layers.dense import FASTEST_RADIANS, Linear, time_features
from unistream_jax.losses.mean_flow import FlowTimes, State, Time, mean_flow_loss, on_path, towards
from unistream_jax.losses.term import Term
from unistream_jax.registry import register_part
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM
from unistream_jax.unistream.batches import Rows
from unistream_jax.unistream.diffusion import TIMES, schedule_at
from unistream_jax.unistream.model import DiffusionHead, HeadConfig, Modulations, UniStream
from unistream_jax.unistream.objective import hidden_states, keyed_noise, take

_INTERVAL_FEATURES = 32


@register_part("unistream/mean_flow_head")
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


@dataclass(frozen=True)
class HeadDistillation:
    """A batch is `[rows, branches, ...]`: the same frames under each branch's conditions."""

    model: UniStream
    student: MeanFlowHead
    window: int
    branch_weights: tuple[float, float, float]
    times: FlowTimes
    draws: int

    def __call__(
        self, params: PyTree, teacher_params: PyTree, batch: Rows, key: PRNGKeyArray
    ) -> dict[str, Term]:
        model = self.model.with_params(teacher_params)
        every = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        hidden = take(
            hidden_states(model, every, self.window), jnp.maximum(every.frame_slots - 1, 0)
        )
        # [rows, frames, draws, branches, width]
        hidden = hidden.reshape(*batch.frame_slots.shape, -1).swapaxes(1, 2)[:, :, None]

        rows = jax.tree.map(lambda x: x[:, 0], batch)
        examples, positions = (take(x, rows.frame_slots) for x in (rows.examples, rows.positions))
        normal = keyed_noise(key, examples, positions, (self.draws, ACOUSTIC_DIM + 5))
        r, t = self.times(normal[..., ACOUSTIC_DIM:])
        clean = model.scale_latents(take(rows.acoustic, rows.frame_slots))[:, :, None]
        z = on_path(clean, normal[..., :ACOUSTIC_DIM], t)

        modulations = model.diffusion_head.modulations(hidden, schedule_at(t)[2])
        branches = linear_velocity(model.diffusion_head, z[..., None, :], t[..., None], modulations)
        guided = jnp.sum(branches * jnp.array(self.branch_weights)[:, None], axis=-2)

        def velocity(z: Array, r: Array, t: Array) -> Array:
            student = self.student.with_params(params["mean_flow_head"])
            return student.velocity(z, hidden[..., 0, :].astype(jnp.float32), r, t)

        mask = rows.frame_mask[..., None].repeat(self.draws, axis=-1)
        return {"mean_flow": mean_flow_loss(velocity, z, guided, r, t, mask)}
