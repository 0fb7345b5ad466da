"""The device mesh, and the one table that says how parameters are split over it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from unistream_jax.data.share import Share
from unistream_jax.errors import UserError
from unistream_jax.layers.row_sharding import ROW_AXES
from unistream_jax.train.config import Parallelism

AXES = ("data", "fsdp", "tensor")
ROWS = PartitionSpec(ROW_AXES)

# The first pattern that ends a parameter's name gives the axes of its last dimensions.
RULES: tuple[tuple[str, tuple[str | None, ...]], ...] = (
    (r"(embedding|lm_head)", ("tensor", "fsdp")),
    (r"(o_proj|down_proj)/kernel", ("tensor", "fsdp")),
    (r"kernel", ("fsdp", "tensor")),
    (r"[qkv]_proj/bias", ("tensor",)),
    (r"", ()),
)


def mesh_shape(config: Parallelism, devices: int) -> dict[str, int]:
    fsdp = max(1, devices // config.tensor) if config.fsdp == "all" else config.fsdp
    data, rest = divmod(devices, fsdp * config.tensor)
    if rest:
        divisors = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UserError(
            f"fsdp={fsdp} x tensor={config.tensor} does not divide {devices} device(s); "
            f"their product must be one of {divisors}"
        )
    return dict(zip(AXES, (data, fsdp, config.tensor), strict=True))


def make_mesh(config: Parallelism, devices: Sequence[jax.Device] | int | None = None) -> Any:
    """A number of devices gives an abstract mesh."""
    types = (AxisType.Auto,) * len(AXES)
    if isinstance(devices, int):
        return AbstractMesh(tuple(mesh_shape(config, devices).values()), AXES, types)
    devices = devices or jax.devices()
    shape = tuple(mesh_shape(config, len(devices)).values())
    # Not `jax.make_mesh`, which refuses GPUs on several hosts.
    return Mesh(create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES, types)


def rows_unit(shape: Mapping[str, int], accumulation: int) -> int:
    """A batch's rows must be a multiple of this."""
    return shape["data"] * shape["fsdp"] * accumulation


def check_rows(rows: int, shape: Mapping[str, int], accumulation: int) -> None:
    if rows % (unit := rows_unit(shape, accumulation)):
        raise UserError(
            f"{rows} rows do not divide over {unit // accumulation} device(s) and "
            f"{accumulation} part(s); use a multiple of {unit}"
        )


def row_share(mesh: Mesh) -> Share:
    hosts = np.vectorize(lambda device: device.process_index)(mesh.devices)
    own = (hosts == jax.process_index()).reshape(-1, mesh.shape["tensor"]).any(axis=1)
    return Share(tuple(np.flatnonzero(own).tolist()), len(own))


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
