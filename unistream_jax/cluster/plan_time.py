"""Estimates the FLOPs of a train step from its traced shapes."""

import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from unistream_jax.train.trainer import Trainer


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
