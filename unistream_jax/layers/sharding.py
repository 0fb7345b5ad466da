"""Sharding constraints on a training mesh: the batch stays split, and weights are gathered.

Without a mesh, the functions here add no constraint.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from unistream_jax.layers.execution import GATHERED

ROW_AXES = ("data", "fsdp")
_keeps_gathered = contextvars.ContextVar("keeps_gathered", default=False)


@contextlib.contextmanager
def keeping_gathered(keep: bool) -> Iterator[None]:
    """A step that is traced inside keeps its gathered weights for the backward pass."""
    before = _keeps_gathered.set(keep)
    try:
        yield
    finally:
        _keeps_gathered.reset(before)


def on_training_mesh() -> bool:
    return "fsdp" in jax.sharding.get_abstract_mesh().auto_axes


def _size(*axes: str) -> int:
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[axis] for axis in axes) if on_training_mesh() else 1


def shard_rows(
    x: Float[Array, "rows ..."], split_features: bool = False
) -> Float[Array, "rows ..."]:
    """Shards the batch axis. `split_features` lets tensor parallelism shard the last one too."""
    if not on_training_mesh() or x.ndim < 2:
        return x
    last = PartitionSpec.UNCONSTRAINED if split_features and _size("tensor") > 1 else None
    return jax.lax.with_sharding_constraint(
        x, PartitionSpec(ROW_AXES, *[None] * (x.ndim - 2), last)
    )


def on_own_rows(
    function: Callable[..., Array], x: Float[Array, "rows ..."], *weights: Array
) -> Array:
    """Runs an operation that the compiler cannot split, such as an FFT, on each device's rows."""
    if _size(*ROW_AXES) == 1 or len(x) % _size(*ROW_AXES):
        return function(x, *weights)
    rows = PartitionSpec(ROW_AXES)
    in_specs = rows, *(PartitionSpec() for _ in weights)
    return jax.shard_map(function, in_specs=in_specs, out_specs=rows)(x, *weights)


def gathered(weights: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """Casts and all-gathers weights. With tensor parallelism, the compiler does the gathering."""
    if _size("fsdp") == 1 or _size("tensor") > 1:
        return weights.astype(dtype)
    # The compiler would otherwise gather the fp32 weights, and cast them afterwards.
    free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * weights.ndim)
    return _gathered(jax.lax.with_sharding_constraint(weights.astype(dtype), free))


@jax.custom_jvp
def _gathered(weights: Array) -> Array:
    return jax.lax.with_sharding_constraint(weights, PartitionSpec())


@_gathered.defjvp
def _gathered_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The gradient stays free to be split, so that it is reduce-scattered and not all-reduced."""
    whole = _gathered(*primals)
    return checkpoint_name(whole, GATHERED) if _keeps_gathered.get() else whole, tangents[0]


class Table:
    """An embedding table or a text head, gathered once however often it is used.

    Each device adds up the gradient of all its uses in fp32. The devices then exchange it once.
    """

    def __init__(self, weights: Float[Array, "entries width"], dtype: DTypeLike) -> None:
        self.weights, self._dtype, self._copies = weights, dtype, None
        if (devices := _size(*ROW_AXES)) > 1 and _size("tensor") == 1:
            whole = gathered(weights, dtype)
            copies = shard_rows(jnp.broadcast_to(whole, (devices, *whole.shape)))
            self._copies = copies.astype(weights.dtype)

    def apply(self, function: Callable[[Array, Array], Array], x: Array) -> Array:
        """Returns `function(table, x)`, which must treat each row of `x` alone."""
        if self._copies is None or x.ndim < 1 or len(x) % len(self._copies):
            return function(self.weights, x)
        by_device = jax.vmap(function)(self._copies, x.reshape(len(self._copies), -1, *x.shape[1:]))
        return by_device.reshape(len(x), *by_device.shape[2:])

    def __getitem__(self, ids: Array) -> Float[Array, "*ids width"]:
        return shard_rows(self.apply(lambda table, own: table[own].astype(self._dtype), ids))

    def logits(
        self, hidden: Float[Array, "*batch width"], entries: Array | slice = slice(None)
    ) -> Float[Array, "*batch entries"]:
        def project(table: Array, x: Array) -> Array:
            chosen = table[entries].astype(x.dtype)
            return jnp.einsum("...w,vw->...v", x, chosen, preferred_element_type=jnp.float32)

        if hidden.ndim == 1:
            return project(self.weights, hidden)
        return shard_rows(self.apply(project, shard_rows(hidden)), split_features=True)
