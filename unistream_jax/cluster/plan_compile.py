"""Compiles a train step for NVIDIA GPUs without any, and times its kernels and transfers."""

import contextlib
import importlib.metadata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jaxtyping import PyTree

from unistream_jax.cluster import hlo
from unistream_jax.cluster.hardware import Hardware
from unistream_jax.errors import UserError, first_line
from unistream_jax.folders import new_file
from unistream_jax.train.chips import CHIPS
from unistream_jax.train.trainer import Trainer

_BANDWIDTH_SHARE = 0.8  # What a large transfer is taken to reach of the peak.
_PRODUCT_SHARE = 0.7  # What a large matrix product is taken to reach of the peak.
_KERNEL_SECONDS, _COLLECTIVE_SECONDS = 2e-6, 2e-5  # The least that one is taken to last.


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
        return seconds / (_BANDWIDTH_SHARE * 1e9)


class _Gpu(NamedTuple):
    """What XLA asks a GPU's driver, beside the figures of its `Chip`."""

    name: str
    capability: str
    multiprocessors: int
    threads: int  # Like the next two, of one multiprocessor.
    fp32_units: int
    shared_kib: int
    l2_mib: int
    gigahertz: float


_AMPERE, _HOPPER = "major: 8", "major: 9 feature_extension: ACCELERATED_FEATURES"
_GPUS = {
    "l4": _Gpu("NVIDIA L4", "major: 8 minor: 9", 58, 1536, 128, 100, 48, 2.04),
    "a100": _Gpu("NVIDIA A100-SXM4-40GB", _AMPERE, 108, 2048, 64, 164, 40, 1.41),
    "a100-80gb": _Gpu("NVIDIA A100-SXM4-80GB", _AMPERE, 108, 2048, 64, 164, 40, 1.41),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", _HOPPER, 132, 2048, 128, 228, 50, 1.98),
    "h200": _Gpu("NVIDIA H200", _HOPPER, 132, 2048, 128, 228, 50, 1.98),
}


@dataclass(frozen=True)
class CompiledStep:
    """XLA's figures for one device and step. The two times are estimated from its schedule."""

    memory_bytes: int
    collective_bytes: dict[str, int]
    kernels: int
    seconds: float
    exposed_seconds: float  # In which no kernel runs, while a collective is waited for.


def compile_only_devices(hardware: Hardware) -> Sequence[jax.Device]:
    if hardware.kind != "gpu":
        raise UserError(
            f"--compile is for NVIDIA hardware ({', '.join(_GPUS)}), not {hardware.name}"
        )
    if not any("cuda" in x.name for x in importlib.metadata.entry_points(group="jax_plugins")):
        raise UserError(
            "--compile needs the 'cuda' extra, though no GPU; "
            "install the project again with it, as in: pip install '.[cuda]'"
        )
    gpu, chip = _GPUS[hardware.chip], CHIPS[hardware.chip]
    limits = {
        "core_count": gpu.multiprocessors,
        "threads_per_core_limit": gpu.threads,
        "fpus_per_core": gpu.fp32_units,
        "shared_memory_per_core": gpu.shared_kib << 10,
        "shared_memory_per_block_optin": (gpu.shared_kib - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "l2_cache_size": gpu.l2_mib << 20,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": int(chip.gigabytes * 1e9),
        "memory_bandwidth": int(chip.memory_bandwidth * 1e9),
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    target = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ {gpu.capability} }} }} "
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    topology = f"1x{hardware.hosts}x{hardware.chips_per_host}"  # Slices, hosts and devices.
    found = topologies.get_topology_desc(gpu.name, "cuda", target_config=target, topology=topology)
    return found.devices


def compile_step(
    trainer: Trainer, batch: PyTree, hardware: Hardware, hlo_file: Path | None = None
) -> CompiledStep:
    with _without_cache():
        try:
            compiled = trainer.trace(batch).lower().compile()
        except jax.errors.JaxRuntimeError as error:
            raise UserError(
                f"XLA cannot compile for {hardware.name}: {first_line(error)}"
            ) from None
    text, memory = compiled.as_text() or "", compiled.memory_analysis()
    assert memory is not None
    if hlo_file:
        with new_file(hlo_file) as file:
            file.write(text.encode())
    events, moved = hlo.schedule(text, hardware.devices), Counter[str]()
    for event in events:
        if isinstance(event, hlo.Collective):
            moved[event.kind] += event.bytes
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    kernels = sum(isinstance(event, hlo.Kernel) for event in events)
    return CompiledStep(
        held + memory.temp_size_in_bytes, dict(moved), kernels, *simulate(events, hardware)
    )


@contextlib.contextmanager
def _without_cache() -> Iterator[None]:
    """Nothing in these programs is autotuned, so a real run must never find one in its cache."""

    def enable(value: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", value)
        reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    enable(False)
    try:
        yield
    finally:
        enable(before)


def simulate(events: Sequence[hlo.Event], hardware: Hardware) -> tuple[float, float]:
    """Returns the step's time and its waiting. Kernels run one at a time, as do collectives."""
    chip, ends = CHIPS[hardware.chip], dict[str, float]()
    now = waited = links_free = 0.0
    for event in events:
        if isinstance(event, hlo.Kernel):
            arithmetic = event.flops / (_PRODUCT_SHARE * chip.teraflops * 1e12)
            memory = event.bytes / (_BANDWIDTH_SHARE * chip.memory_bandwidth * 1e9)
            now += max(arithmetic, memory, _KERNEL_SECONDS)
        elif isinstance(event, hlo.Collective):
            span = max(event.group) - min(event.group) + 1
            seconds = Transfer(event.bytes, len(event.group), span).seconds(hardware)
            links_free = ends[event.name] = max(now, links_free) + _COLLECTIVE_SECONDS + seconds
        else:
            wait = max(ends.get(event.name, 0) - now, 0)
            now, waited = now + wait, waited + wait
    return now, waited
