"""The device mesh, and the one table that says how parameters are split over it."""

import re
from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from unistream_jax.errors import UserError
from unistream_jax.train.config import Parallelism

AXES = ("data", "fsdp", "tensor")
ROWS = PartitionSpec(("data", "fsdp"))

# The first pattern that ends a parameter's name gives the axes of its last dimensions.
RULES: tuple[tuple[str, tuple[str | None, ...]], ...] = (
    (r"(embedding|lm_head)", ("tensor", "fsdp")),
    (r"(o_proj|down_proj)/kernel", ("tensor", "fsdp")),
    (r"kernel", ("fsdp", "tensor")),
    (r"[qkv]_proj/bias", ("tensor",)),
    (r"", ()),
)


def make_mesh(config: Parallelism, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = devices or jax.devices()
    data, rest = divmod(len(devices), config.fsdp * config.tensor)
    if rest:
        raise UserError(
            f"fsdp={config.fsdp} x tensor={config.tensor} does not divide {len(devices)} device(s)"
        )
    shape = (data, config.fsdp, config.tensor)
    return jax.make_mesh(shape, AXES, (AxisType.Auto,) * len(AXES), devices=devices)


def tree_shardings(tree: PyTree, mesh: Mesh) -> PyTree:
    """For parameters or optimiser state. A dimension that its axis does not divide stays whole."""

    def sharding(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        axes = next(axes for pattern, axes in RULES if re.search(pattern + "$", name))
        padded = ((None,) * leaf.ndim + axes)[len(axes) :]
        fitting = [
            axis if axis and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(padded, leaf.shape, strict=True)
        ]
        return NamedSharding(mesh, PartitionSpec(*fitting))

    return jax.tree.map_with_path(sharding, tree)
