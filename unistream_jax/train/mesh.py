"""The device mesh, and the one table that says how parameters are split over it."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from unistream_jax.data.packing import Share
from unistream_jax.errors import UserError
from unistream_jax.layers.sharding import ROW_AXES
from unistream_jax.train.config import Parallelism

AXES = ("data", "fsdp", "tensor")
_AXIS_TYPES = (AxisType.Auto,) * len(AXES)
ROWS = PartitionSpec(ROW_AXES)
Devices = Sequence[jax.Device] | AbstractMesh | int | None

# The first pattern that ends a parameter's name gives the axes of its last dimensions. `fsdp` takes
# the first that it divides: shards of the first dimension are gathered without a transpose.
RULES: tuple[tuple[str, tuple[tuple[str, ...], ...]], ...] = (
    (r"(embedding|lm_head|(o_proj|down_proj)/kernel)", (("tensor", "fsdp"), ("fsdp",))),
    (r"kernel", (("fsdp",), ("tensor", "fsdp"))),
    (r"[qkv]_proj/bias", (("tensor",),)),
    (r"", ()),
)


def mesh_shape(config: Parallelism, devices: int, fast_devices: int = 0) -> dict[str, int]:
    """Returns each axis's size. `fast_devices` share a fast interconnect; by default, all do."""
    if isinstance(fsdp := config.fsdp, str):
        among = fast_devices if fsdp == "auto" and fast_devices else devices
        fsdp = 1 if config.pmap else max(1, among // config.tensor)
    data, rest = divmod(devices, fsdp * config.tensor)
    if rest:
        divisors = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UserError(
            f"fsdp={fsdp} x tensor={config.tensor} does not divide {devices} device(s); "
            f"their product must be one of {divisors}"
        )
    return dict(zip(AXES, (data, fsdp, config.tensor), strict=True))


def abstract_mesh(shape: Mapping[str, int], device: AbstractDevice | None = None) -> AbstractMesh:
    """Returns a mesh for tracing a step, with the kernels that `device` would choose."""
    return AbstractMesh(tuple(shape.values()), AXES, _AXIS_TYPES, abstract_device=device)


def make_mesh(config: Parallelism, devices: Devices = None) -> Any:
    """Returns a mesh of all of the job's devices by default. A number gives an abstract one."""
    if isinstance(devices, AbstractMesh):
        return devices
    if isinstance(devices, int):
        return abstract_mesh(mesh_shape(config, devices))
    devices = devices or jax.devices()
    islands = defaultdict[int, list](list)  # The devices of each TPU slice, or else of each host.
    for device in devices:
        on_tpu = device.platform == "tpu"
        islands[getattr(device, "slice_index", 0) if on_tpu else device.process_index] += [device]
    fast = math.gcd(*map(len, islands.values()))
    data, *inner = mesh_shape(config, len(devices), fast).values()
    if data % len(islands) or fast * len(islands) != len(devices):  # A group of shards spans them.
        parts, shape = [list(devices)], (data, *inner)
    else:
        parts, shape = list(islands.values()), (data // len(islands), *inner)
    # Not `jax.make_mesh`, which refuses GPUs on several hosts.
    grids = [create_device_mesh(shape, part, allow_split_physical_axes=True) for part in parts]
    return Mesh(np.concatenate(grids), AXES, _AXIS_TYPES)


def rows_unit(shape: Mapping[str, int], accumulation: int) -> int:
    """Returns the number that a batch size must be a multiple of."""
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


def device_bytes(tree: PyTree) -> int:
    """Returns the bytes that one device holds of some sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def tree_shardings(tree: PyTree, mesh: Mesh, over: Sequence[str] = AXES) -> PyTree:
    """Applies `RULES` to a tree. A dimension that its axis does not divide stays whole."""

    def sharding(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        rule = next(axes for pattern, axes in RULES if re.search(pattern + "$", name))
        padded = (((),) * leaf.ndim + rule)[len(rule) :]
        free, spec = set(over), []
        for axes, size in zip(padded, leaf.shape, strict=True):
            taken = []
            for axis in axes:
                if axis in free and size % mesh.shape[axis] == 0:
                    taken.append(axis)
                    size //= mesh.shape[axis]
            free -= set(taken)
            spec.append(tuple(taken) or None)
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(sharding, tree)


def split_axes(array: jax.ShapeDtypeStruct) -> list[tuple[str, ...]]:
    """Returns, for each dimension, the mesh axes with several devices that split it."""
    sizes = array.sharding.mesh.shape
    each = ((x,) if isinstance(x, str) else x or () for x in array.sharding.spec)
    return [tuple(axis for axis in axes if sizes[axis] > 1) for axes in each]


def is_split(array: jax.ShapeDtypeStruct, axis: str) -> bool:
    return any(axis in axes for axes in split_axes(array))
