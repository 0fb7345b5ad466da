"""Keeps activations split by row, so that FSDP gathers the weights and not the batch."""

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

ROW_AXES = ("data", "fsdp")


def on_training_mesh() -> bool:
    return "fsdp" in jax.sharding.get_abstract_mesh().auto_axes


def shard_rows(
    x: Float[Array, "rows ..."], split_features: bool = False
) -> Float[Array, "rows ..."]:
    """With `split_features`, the compiler may also split the last axis, for tensor parallelism."""
    if not on_training_mesh() or x.ndim < 2:
        return x
    free = split_features and jax.sharding.get_abstract_mesh().shape["tensor"] > 1
    last = PartitionSpec.UNCONSTRAINED if free else None
    return jax.lax.with_sharding_constraint(
        x, PartitionSpec(ROW_AXES, *[None] * (x.ndim - 2), last)
    )
