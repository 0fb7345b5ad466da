"""GKE's fast networks between hosts of eight H100s or H200s, and what a pod needs to use them.

The settings are those of Google's guide "Maximize GPU network bandwidth in Standard mode clusters"
and of the manifests in GoogleCloudPlatform/container-engine-accelerators.
"""

import json
from dataclasses import dataclass, field, replace

from unistream_jax.cluster import job
from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.options import Launch
from unistream_jax.errors import UserError

OFF = "none"
_GPUS = 8  # A pod must take all of its node's GPUs.
_LIBRARIES = "/usr/local/nvidia/lib64"
_HOST = "/home/kubernetes/bin"
_DRIVER = {_LIBRARIES: f"{_HOST}/nvidia/lib64"}
_KERNEL = {"/hostsysfs": "/sys", "/hostprocsysfs": "/proc/sys"}
_SOCKET = "/run/tcpx"  # By default it would take the place of /tmp.
_DEVICES = (*(f"/dev/nvidia{n}" for n in range(_GPUS)), "/dev/nvidiactl", "/dev/nvidia-uvm")


@dataclass(frozen=True)
class Sidecar:
    """The daemon that receives into the GPUs' memory."""

    name: str
    command: tuple[str, ...]
    capabilities: tuple[str, ...]
    devices: tuple[str, ...]
    host_paths: dict[str, str]  # By their paths in the container.
    environment: dict[str, str] = field(default_factory=lambda: {"LD_LIBRARY_PATH": _LIBRARIES})


@dataclass(frozen=True)
class GpuDirect:
    name: str
    networks: tuple[str, ...]  # The cluster's Network objects for eth1 and on.
    host_paths: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)
    script: str = ""  # The node's own NCCL settings.
    sidecar: Sidecar | None = None

    @property
    def annotations(self) -> dict[str, str]:
        networks = enumerate(("default", *self.networks))
        interfaces = [{"interfaceName": f"eth{n}", "network": name} for n, name in networks]
        annotations = {
            "networking.gke.io/default-interface": "eth0",
            "networking.gke.io/interfaces": json.dumps(interfaces),
        }
        if self.sidecar:
            devices = "".join(f"- path: {path}\n" for path in self.sidecar.devices)
            annotations[f"devices.gke.io/container.{self.sidecar.name}"] = devices
        return annotations


def _bindings(first_socket: str, second_socket: str) -> str:
    return f"eth1:{first_socket};eth2:{first_socket};eth3:{second_socket};eth4:{second_socket}"


_TCPX = GpuDirect(
    "GPUDirect-TCPX",
    tuple(f"vpc{n}" for n in range(1, 5)),
    _DRIVER | {_SOCKET: _SOCKET},
    {
        "NCCL_SOCKET_IFNAME": "eth0",
        "NCCL_ALGO": "Ring",
        "NCCL_PROTO": "Simple",
        "NCCL_CROSS_NIC": "0",
        "NCCL_NET_GDR_LEVEL": "PIX",
        "NCCL_P2P_PXN_LEVEL": "0",
        "NCCL_DYNAMIC_CHUNK_SIZE": "524288",
        "NCCL_P2P_NET_CHUNKSIZE": "524288",
        "NCCL_P2P_PCI_CHUNKSIZE": "524288",
        "NCCL_P2P_NVL_CHUNKSIZE": "1048576",
        "NCCL_BUFFSIZE": "4194304",
        "NCCL_NSOCKS_PERTHREAD": "4",
        "NCCL_SOCKET_NTHREADS": "1",
        "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "eth1,eth2,eth3,eth4",
        "NCCL_GPUDIRECTTCPX_CTRL_DEV": "eth0",
        "NCCL_GPUDIRECTTCPX_TX_BINDINGS": _bindings("8-21,112-125", "60-73,164-177"),
        "NCCL_GPUDIRECTTCPX_RX_BINDINGS": _bindings("22-35,126-139", "74-87,178-191"),
        "NCCL_GPUDIRECTTCPX_PROGRAM_FLOW_STEERING_WAIT_MICROS": "500000",
        "NCCL_GPUDIRECTTCPX_UNIX_CLIENT_PREFIX": _SOCKET,
    },
    sidecar=Sidecar(
        "tcpx-daemon",
        (
            *("/tcpgpudmarxd/build/app/tcpgpudmarxd", "--gpu_nic_preset", "a3vm"),
            *("--gpu_shmem_type", "fd", "--uds_path", _SOCKET),
            *("--setup_param", '"--verbose 128 2 0 "'),
        ),
        ("NET_ADMIN",),
        _DEVICES,
        _DRIVER | _KERNEL | {_SOCKET: _SOCKET},
    ),
)
_RECEIVER, _APERTURE = "/fts/entrypoint_rxdm_container.sh", "/dev/aperture_devices"
_TCPXO = GpuDirect(
    "GPUDirect-TCPXO",
    tuple(f"vpc{n}" for n in range(1, 9)),
    _DRIVER | {_APERTURE: _APERTURE},
    {"NCCL_LIB_DIR": _LIBRARIES, "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": _APERTURE},
    f"{_LIBRARIES}/nccl-env-profile.sh",
    Sidecar(
        "tcpxo-daemon",
        (
            *("/bin/sh", "-c"),
            f"chmod 755 {_RECEIVER} && "
            f"exec {_RECEIVER} --num_hops=2 --num_nics=8 --uid= --alsologtostderr",
        ),
        ("NET_ADMIN", "NET_BIND_SERVICE"),
        (*_DEVICES, "/dev/dmabuf_import_helper"),
        _DRIVER | _KERNEL,
    ),
)
_RDMA = GpuDirect(
    "GPUDirect RDMA",
    ("gvnic-1", *(f"rdma-{n}" for n in range(_GPUS))),
    {"/usr/local/nvidia": f"{_HOST}/nvidia", "/usr/local/gib": f"{_HOST}/gib"},
    script="/usr/local/gib/scripts/set_nccl_env.sh",
)
_BY_ACCELERATOR = {
    "nvidia-h100-80gb": _TCPX,
    "nvidia-h100-mega-80gb": _TCPXO,
    "nvidia-h200-141gb": _RDMA,
}


def possible(hardware: Hardware, accelerator: str) -> GpuDirect | None:
    """Returns the network of nodes with this accelerator label, if the job can use it."""
    whole_hosts = hardware.hosts > 1 and hardware.chips_per_host == _GPUS
    return _BY_ACCELERATOR.get(accelerator) if whole_hosts else None


def chosen(offered: GpuDirect | None, launch: Launch) -> GpuDirect | None:
    """The sidecar has no default, since its version must match the plugin on the nodes."""
    if launch.gpu_networks == OFF:
        return None
    if launch.gpu_sidecar and not (offered and offered.sidecar):
        raise UserError(f"--gpu-sidecar is for several hosts of {_GPUS} H100s")
    if not launch.gpu_networks:
        return None if offered and offered.sidecar and not launch.gpu_sidecar else offered
    if offered is None:
        raise UserError(f"--gpu-networks is for several hosts of {_GPUS} H100s or H200s")
    if offered.sidecar and not launch.gpu_sidecar:
        raise UserError(f"{offered.name} needs --gpu-sidecar IMAGE as well as --gpu-networks")
    names = tuple(launch.gpu_networks.split(","))
    if not all(names) or not len(names) == len(set(names)) == len(offered.networks):
        raise UserError(
            f"--gpu-networks: {offered.name} needs {len(offered.networks)} different names, "
            f"as in {','.join(offered.networks)}"
        )
    return replace(offered, networks=names)


def is_missing(gpudirect: GpuDirect) -> bool:
    """Tells whether the cluster reports the networks missing. Not every user may look them up."""
    try:
        job.pipe_to(["kubectl", "get", "networks.networking.gke.io", "--", *gpudirect.networks], "")
    except UserError as error:
        return "NotFound" in str(error) or "doesn't have a resource type" in str(error)
    return False
