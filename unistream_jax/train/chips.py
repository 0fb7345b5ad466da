"""Accelerators: their makers' figures for dense bfloat16, and XLA's options for them."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from unistream_jax.layers.execution import cpu_compiler_options

_COMBINED_BYTES = 16_000_000


@dataclass(frozen=True)
class Chip:
    kinds: tuple[str, ...]  # Parts of JAX's `device_kind`.
    gigabytes: float
    teraflops: float
    memory_bandwidth: float  # GB/s.
    link_bandwidth: float  # GB/s in one direction, to the rest of its host or TPU slice.
    network_bandwidth: float = 12.5  # GB/s of its host on Google Cloud.


# A device's kind matches the last entry that it can.
CHIPS = {
    "l4": Chip(("NVIDIA L4 ",), 24, 121, 300, 32),
    "a100": Chip(("A100",), 40, 312, 1555, 300),
    "a100-80gb": Chip(("A100-SXM4-80GB", "A100 80GB"), 80, 312, 2039, 300),
    "h100": Chip(("H100 80GB HBM3",), 80, 989, 3350, 450, 100),
    "h200": Chip(("NVIDIA H200",), 141, 989, 4800, 450, 400),
    # A TPU's link bandwidth is that of one link along each axis of its torus.
    "v3": Chip(("TPU v3",), 16, 61.5, 450, 100),  # One of a chip's two cores.
    "v4": Chip(("TPU v4",), 32, 275, 1200, 135),
    "v5p": Chip(("TPU v5",), 95, 459, 2765, 270),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 16, 197, 819, 90),
    "v6e": Chip(("TPU v6",), 32, 918, 1640, 180),
}


def chip_of(device_kind: str) -> Chip | None:
    matching = (c for c in CHIPS.values() if any(kind in f"{device_kind} " for kind in c.kinds))
    return [None, *matching][-1]


@functools.cache
def peak_flops(device: jax.Device) -> float:
    """Returns the peak FLOP/s. An unlisted device, such as a CPU, is timed on a large matmul."""
    if chip := chip_of(device.device_kind):
        return chip.teraflops * 1e12
    size, dtype = (1024, "float32") if device.platform == "cpu" else (8192, "bfloat16")
    matrix, durations = jax.device_put(np.ones((size, size), dtype), device), []
    for _ in range(6):
        started = time.perf_counter()
        jax.block_until_ready(matrix @ matrix)
        durations.append(time.perf_counter() - started)
    return 2 * size**3 / min(durations)


def compiler_options(mesh: Mesh | AbstractMesh) -> dict[str, Any]:
    """Returns options for one train step. TPUs need none, as they overlap collectives anyway."""
    device = mesh.abstract_mesh.abstract_device
    if device and device.platform == "cpu":
        return cpu_compiler_options()
    if not device or device.platform != "gpu":
        return {}
    # cuBLAS suits products of this size, and spares compiling and tuning a kernel for each.
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
    if mesh.size > 1:
        options["xla_gpu_enable_latency_hiding_scheduler"] = True
        # Combined, a layer's gradients would all wait for the last one, with nothing left to do.
        threshold = _COMBINED_BYTES // mesh.shape["fsdp"]
        options["xla_gpu_reduce_scatter_combine_threshold_bytes"] = threshold
        # A layer's collectives run during its neighbour.
        for kind in ("all_gather", *["all_reduce"] * (mesh.shape["data"] > 1)):
            options[f"xla_gpu_pipeline_{kind}"] = "COLLECTIVE_PIPELINING_MODE_ON"
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
