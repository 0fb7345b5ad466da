"""Estimates a train step's memory and FLOPs from its traced shapes."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh
from jaxtyping import PyTree

from unistream_jax.train.mesh import device_bytes, rows_unit
from unistream_jax.train.step import weighted_loss
from unistream_jax.train.trainer import Trainer

# An array as large as the largest, its gradient and a product of the two are alive together.
_LARGEST_ALIVE = 3


def estimate_memory(trainer: Trainer, batch: PyTree) -> dict[str, int]:
    """Returns the bytes per device, by use. Activations count as whole along the `tensor` axis."""
    state, accumulation = trainer.abstract_state, trainer.config.accumulation
    unit = rows_unit(trainer.mesh.shape, accumulation)
    # What grows with the batch is what differs between one device's rows and twice as many.
    kept, arrays = _trace(trainer, batch, 1, unit)
    kept_for_twice, arrays_for_twice = _trace(trainer, batch, 2, unit)
    largest = max(map(_size, arrays - arrays_for_twice), default=0)
    return {
        "weights": device_bytes((state.trainable, state.frozen)),
        "optimiser": device_bytes(state.optimizer),
        "teachers and fixed weights": device_bytes(trainer.abstract_constants),
        "gathered weights": trainer.gathered_bytes * trainer.whole_weights,
        "gradients": device_bytes(state.trainable) * min(accumulation, 2),
        "activations": kept_for_twice - kept,
        "working space": _LARGEST_ALIVE * largest + _weights_in_flight(trainer),
    }


def _size(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _trace(trainer: Trainer, batch: PyTree, times: int, unit: int) -> tuple[int, set[Any]]:
    """Returns the bytes that the forward pass keeps for the backward pass, and its arrays."""
    learner = trainer.learner

    def forward(state: Any, constants: PyTree, rows: PyTree) -> PyTree:
        def loss(trainable: PyTree) -> jax.Array:
            params = state._replace(trainable=trainable).params
            terms = learner.objective(params, constants, rows, jax.random.key(0))
            return weighted_loss(terms, learner.loss_weights)

        return jax.tree.leaves(jax.vjp(loss, state.trainable)[1])

    def unsharded(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    def own_rows(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((times * len(x) // unit, *x.shape[1:]), x.dtype)

    given = jax.tree.map(unsharded, (trainer.abstract_state, trainer.abstract_constants))
    one_device = AbstractMesh((), (), abstract_device=trainer.mesh.abstract_mesh.abstract_device)
    with jax.sharding.use_abstract_mesh(one_device):  # For that device's kernels.
        traced = jax.make_jaxpr(forward)(*given, jax.tree.map(own_rows, batch))
    kept = [result.aval for result in traced.jaxpr.outvars]
    return sum(map(_size, kept)), set(_arrays(traced.jaxpr))


def _arrays(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name != "scan":  # Its results are stacks of the arrays inside it.
            yield from (
                v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray)
            )
    for inner in subjaxprs(jaxpr):
        yield from _arrays(inner)


def _weights_in_flight(trainer: Trainer) -> int:
    """Returns the bytes of the largest matrix's whole copies, which include its gradient's."""
    state, mesh = trainer.abstract_state, trainer.mesh.shape
    leaves = jax.tree.leaves((state.trainable, trainer.abstract_constants))
    largest = max(4 * math.prod(x.shape[-2:]) for x in leaves) // mesh["tensor"]
    return largest * (_LARGEST_ALIVE if mesh["fsdp"] > 1 else 1)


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
