"""Hardware names such as `h100x8` and `v5e-256`, and the hosts and devices that they mean."""

import math
import re
from dataclasses import dataclass, replace

from unistream_jax.errors import UserError
from unistream_jax.threads import job_count

GPUS = ("l4", "a100", "a100-80gb", "h100", "h200")
_GPUS_PER_HOST = 8
_CHIPS_PER_POD_HOST = 4

# Of Google Cloud's G2, A2 and A3 machines: the vCPUs for each GPU, and those of the largest.
_GPU_CORES = {
    "l4": (12, 96),
    "a100": (12, 96),
    "a100-80gb": (12, 96),
    "h100": (26, 208),
    "h200": (28, 224),
}

_V3 = ("2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32")
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8"),
    *("4x8x8", "8x8x8", "8x8x16", "8x16x16", "16x16x16"),
)


@dataclass(frozen=True)
class _TpuGeneration:
    topologies: tuple[str, ...]
    counted_per_chip: int  # What the number in a slice's name counts: 2 for cores, 1 for chips.
    cores: dict[int, int]  # A host's vCPUs, by the number of its chips.
    devices_per_chip: int = 1


_TPUS = {
    "v3": _TpuGeneration(_V3, 2, {4: 48}, devices_per_chip=2),
    "v4": _TpuGeneration(_CUBIC, 2, {4: 240}),
    "v5e": _TpuGeneration(_FLAT, 1, {1: 24, 4: 112, 8: 224}),
    "v5p": _TpuGeneration(_CUBIC, 2, {4: 208}),
    "v6e": _TpuGeneration(_FLAT, 1, {1: 44, 4: 180, 8: 180}),
}


@dataclass(frozen=True)
class Hardware:
    name: str
    chip: str
    devices: int  # As JAX counts them, over all hosts.
    hosts: int
    topology: str = ""  # The shape of a TPU slice in chips, such as 4x4.

    @property
    def kind(self) -> str:
        """The platform, which is `cpu`, `gpu` or `tpu`."""
        return "tpu" if self.chip in _TPUS else "gpu" if self.chip in GPUS else "cpu"

    @property
    def chips_per_host(self) -> int:
        return (_chips(self.topology) if self.topology else self.devices) // self.hosts

    @property
    def cores_per_host(self) -> int:
        """The vCPUs of the usual cloud machine with this many chips. For cpu, this machine's."""
        if self.kind == "cpu":
            return job_count(None)
        if self.kind == "tpu":
            return _TPUS[self.chip].cores[self.chips_per_host]
        each, most = _GPU_CORES[self.chip]
        return min(each * self.chips_per_host, most)

    @property
    def fast_devices(self) -> int:
        """How many devices share the fast interconnect: a TPU slice's, or else one host's."""
        return self.devices if self.kind == "tpu" else self.devices // self.hosts

    def with_cpu_devices(self, count: int) -> "Hardware":
        """Returns the hardware with its hosts' CPUs split into `count` devices."""
        if self.kind != "cpu":
            return self
        return replace(self, devices=self.hosts * max(1, count // self.hosts))


def parse_hardware(name: str, hosts: int | None = None) -> Hardware:
    """Parses a name of the whole job's accelerators. `hosts` only says how they are spread.

    GPUs fill hosts of 8 unless told otherwise. A TPU slice has a fixed number of hosts,
    except that eight v5e or v6e chips are one host or two. `cpu` is one device on each host.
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
    in_a_pod = math.ceil(chips / _CHIPS_PER_POD_HOST)
    possible = sorted({1, in_a_pod}) if chips in generation.cores else [in_a_pod]
    if hosts not in (None, *possible):
        counts = " or ".join(map(str, possible))
        raise UserError(f"{name} always has {counts} host(s), not {hosts}; leave out --hosts")
    devices = chips * generation.devices_per_chip
    return Hardware(name, chip, devices, hosts or possible[0], topologies[size])


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
