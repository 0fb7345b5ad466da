"""Hardware names such as `h100x8` and `v5e-256`, and the hosts and devices that they mean."""

import math
import re
from dataclasses import dataclass, replace

from unistream_jax.errors import UserError

GPUS = ("l4", "a100", "a100-80gb", "h100", "h200")
_GPUS_PER_HOST = 8
_CHIPS_PER_POD_HOST = 4

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8"),
    *("4x8x8", "8x8x8", "8x8x16", "8x16x16", "16x16x16"),
)


@dataclass(frozen=True)
class _TpuGeneration:
    topologies: tuple[str, ...]
    counted_per_chip: int
    """What the number in a slice's name counts: 2 for cores, 1 for chips."""
    devices_per_chip: int = 1
    most_chips_on_one_host: int = _CHIPS_PER_POD_HOST


_TPUS = {
    "v3": _TpuGeneration(("2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32"), 2, 2),
    "v4": _TpuGeneration(_CUBIC, 2),
    "v5e": _TpuGeneration(_FLAT, 1, most_chips_on_one_host=8),
    "v5p": _TpuGeneration(_CUBIC, 2),
    "v6e": _TpuGeneration(_FLAT, 1, most_chips_on_one_host=8),
}


@dataclass(frozen=True)
class Hardware:
    name: str
    chip: str
    devices: int
    """As JAX counts them, over all hosts."""
    hosts: int
    topology: str = ""
    """The shape of a TPU slice in chips, such as 4x4."""

    @property
    def kind(self) -> str:
        """cpu, gpu or tpu."""
        return "tpu" if self.chip in _TPUS else "gpu" if self.chip in GPUS else "cpu"

    @property
    def chips_per_host(self) -> int:
        return (_chips(self.topology) if self.topology else self.devices) // self.hosts

    def with_cpu_devices(self, count: int) -> "Hardware":
        """For an experiment that splits its hosts' CPUs into `count` devices."""
        if self.kind != "cpu":
            return self
        return replace(self, devices=self.hosts * max(1, count // self.hosts))


def parse_hardware(name: str, hosts: int | None = None) -> Hardware:
    """The name gives the whole job's accelerators; `hosts` only says how they are spread.

    GPUs fill hosts of 8 unless told otherwise. A TPU slice has a fixed number of hosts.
    `cpu` is one device on each host.
    """
    if hosts is not None and hosts < 1:
        raise UserError(f"--hosts must be at least 1, not {hosts}")
    name = name.lower()
    if name == "cpu":
        return Hardware(name, "cpu", devices=hosts or 1, hosts=hosts or 1)
    if gpus := re.fullmatch(rf"({'|'.join(GPUS)})(?:x([1-9][0-9]{{0,5}}))?", name):
        return _gpus(name, gpus[1], int(gpus[2] or 1), hosts)
    if tpus := re.fullmatch(rf"({'|'.join(_TPUS)})-([0-9]{{1,6}})", name):
        return _tpu_slice(name, tpus[1], int(tpus[2]), hosts)
    raise UserError(
        f"no hardware '{name}'; give cpu, GPUs as in h100 or h100x16 ({', '.join(GPUS)}), "
        f"or a TPU slice as in v5e-256 ({', '.join(_TPUS)})"
    )


def _gpus(name: str, chip: str, count: int, hosts: int | None) -> Hardware:
    if hosts is None:
        hosts = math.ceil(count / _GPUS_PER_HOST)
        if hosts > 1 and count % _GPUS_PER_HOST:
            raise UserError(
                f"{name} does not fill hosts of {_GPUS_PER_HOST} GPUs; "
                f"use {chip}x{hosts * _GPUS_PER_HOST}, or give --hosts"
            )
    if count % hosts:
        raise UserError(
            f"{name} counts the GPUs of all hosts and does not divide over {hosts}; "
            f"for {count} on each host, use {chip}x{count * hosts}"
        )
    return Hardware(name, chip, count, hosts)


def _tpu_slice(name: str, chip: str, size: int, hosts: int | None) -> Hardware:
    generation = _TPUS[chip]
    topologies = {_chips(t) * generation.counted_per_chip: t for t in generation.topologies}
    if size not in topologies:
        sizes = ", ".join(map(str, topologies))
        raise UserError(f"no TPU slice '{name}'; the sizes of {chip} are {sizes}")
    chips = _chips(topologies[size])
    needed = 1 if chips <= generation.most_chips_on_one_host else chips // _CHIPS_PER_POD_HOST
    if hosts not in (None, needed):
        raise UserError(f"{name} always has {needed} host(s), not {hosts}; leave out --hosts")
    return Hardware(name, chip, chips * generation.devices_per_chip, needed, topologies[size])


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
