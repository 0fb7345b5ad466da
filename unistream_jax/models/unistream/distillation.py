"""Stage 3's objective: the guided diffusion head, distilled into a mean-flow student."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from unistream_jax.data.rows import ACOUSTIC_DIM, Rows
from unistream_jax.losses.mean_flow import FlowTimes, mean_flow_loss, on_path
from unistream_jax.losses.term import Term
from unistream_jax.models.unistream.diffusion import schedule_at
from unistream_jax.models.unistream.mean_flow_head import MeanFlowHead, linear_velocity
from unistream_jax.models.unistream.model import UniStream
from unistream_jax.models.unistream.objective import hidden_states, keyed_noise, take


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
