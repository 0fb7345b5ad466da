"""Estimates the FLOPs and the communication of a train step from its traced shapes."""

import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from unistream_jax.cluster.hardware import Hardware
from unistream_jax.layers.execution import compute_dtype
from unistream_jax.train.chips import CHIPS
from unistream_jax.train.mesh import is_split
from unistream_jax.train.trainer import Trainer

BANDWIDTH_SHARE = 0.8  # What a large transfer is taken to reach of a link's or a memory's peak.


class Transfer(NamedTuple):
    """`bytes` is the size of the whole arrays, and twice that for an all-reduce."""

    bytes: float
    devices: int
    span: int  # From the group's first device to its last, in the mesh's order.

    def seconds(self, hardware: Hardware) -> float:
        if hardware.kind == "cpu":
            return 0.0
        chip, sent = CHIPS[hardware.chip], self.bytes * (1 - 1 / self.devices)
        seconds = sent / chip.link_bandwidth
        if (hosts := min(self.devices, -(-self.span // hardware.fast_devices))) > 1:
            # The groups that have a device on a host share its network.
            groups = hardware.fast_devices * hosts / self.devices
            seconds = max(seconds, groups * self.bytes * (1 - 1 / hosts) / chip.network_bandwidth)
        return seconds / (BANDWIDTH_SHARE * 1e9)


def step_flops(trainer: Trainer, batch: PyTree) -> float:
    """Returns the learner's own count of useful FLOPs, or else that of all the step's matmuls."""
    if trainer.learner.work and (flops := float(jax.jit(trainer.learner.work)(batch).flops)):
        return flops
    jaxpr = trainer.trace(batch).jaxpr.jaxpr
    return _product_flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _product_flops(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = (equation.invars[0].aval.shape[i] for i in params["dimension_numbers"][0][0])
            total += 2.0 * equation.outvars[0].aval.size * math.prod(summed)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            taps = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * taps / math.prod(params["lhs_dilation"])
        else:
            times = params["mesh"].size if name == "shard_map" else params.get("length", 1)
            total += times * sum(map(_product_flops, jaxprs_in_params(params)))
    return total


def step_transfers(trainer: Trainer) -> list[Transfer]:
    """Returns the transfers of weights and gradients, without those of tensor parallelism."""
    state, (data, fsdp, tensor) = trainer.abstract_state, trainer.mesh.shape.values()
    each = compute_dtype(trainer.config.precision).itemsize / tensor

    def split_bytes(tree: PyTree) -> float:
        return each * sum(x.size for x in jax.tree.leaves(tree) if is_split(x, "fsdp"))

    split = split_bytes(state.trainable)
    unsplit = each * sum(x.size for x in state.trainable.values()) - split
    passes = 1 if trainer.whole_weights and tensor == 1 else 2
    gathers = passes * trainer.gathered_bytes + split_bytes(trainer.abstract_constants)
    transfers = [
        Transfer(gathers + split, fsdp, fsdp * tensor),
        Transfer(2 * split / fsdp, data, trainer.mesh.size),
        Transfer(2 * unsplit, data * fsdp, trainer.mesh.size),
    ]
    parts = trainer.config.accumulation
    return [t._replace(bytes=parts * t.bytes) for t in transfers if t.devices > 1]
