"""What a user asks the launcher for. The docstrings are its help text."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, UseAppendAction, arg

from unistream_jax.errors import UserError

Target = Literal["local", "vertex", "gke", "slurm"]
_Settings = Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="NAME=VALUE")]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Run an experiment here or submit it to a cluster. The same command again resumes."""

    experiment: Positional[Path]
    """A Python file that defines experiment()."""
    overrides: Positional[tuple[str, ...]] = ()
    """Settings to change, as in: tts.training.steps=100 parallelism.fsdp=4"""
    workdir: str
    """A folder or gs:// URL. A sweep makes a folder in it for each point."""
    data: str = ""
    """A folder or gs:// URL made by `unistream prepare`."""
    xm: bool = False
    """Submit through XManager, or as a JobSet where XManager cannot request the hardware."""
    target: Target | None = None
    """Where to run. By default here, or with --xm on the service that offers --hardware."""
    hardware: str | None = None
    """The whole job's accelerators, as in: cpu, a100x8, h100x32, v4-32, v5e-256"""
    hosts: int | None = None
    """How many processes, one on each host. By default as many as --hardware needs."""
    sweep: _Settings = ()
    """A setting and its values, as in seed=0,1 or as a JSON list. Repeat it for a grid."""
    name: str = ""
    """What the scheduler calls the job. By default the experiment file's name."""
    env: _Settings = ()
    """An environment variable for the job."""
    dry_run: bool = False
    """Print what would be submitted, and submit nothing."""
    max_restarts: int = 50
    """Slurm and GKE: how often a preempted or broken-off job starts again."""
    sbatch: _Settings = ()
    """Slurm: a long option of sbatch without its dashes, as in partition=gpu or exclusive."""
    image: str = field(default_factory=lambda: os.environ.get("UNISTREAM_IMAGE", ""))
    """Vertex AI and GKE: an image built from the Dockerfile. By default $UNISTREAM_IMAGE."""
    region: str = ""
    """Vertex AI: the region to run in. By default us-central1."""
    max_days: int | None = None
    """Vertex AI: the job's time limit in days. By default 30."""
    disk_gb: int | None = None
    """Vertex AI: the size of each host's disk in GB. By default 500, or a TPU VM's own."""
    namespace: str = ""
    """GKE: the Kubernetes namespace. By default that of kubectl's current context."""
    service_account: str = ""
    """GKE: the Kubernetes service account that may use the buckets."""
    queue: str = ""
    """GKE: a Kueue local queue to wait in."""
    node_selector: _Settings = ()
    """GKE: a node label to require, as in cloud.google.com/gke-spot=true"""
    volume: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="CLAIM=/PATH")] = ()
    """GKE: a persistent volume claim to mount on every host."""
    gpu_networks: str = ""
    """GKE: GPUDirect's networks, with commas; or none. By default the names in Google's guides."""
    gpu_sidecar: str = ""
    """GKE: the image of the receive daemon that GPUDirect needs on H100s."""


def split_settings(option: str, settings: tuple[str, ...]) -> dict[str, str]:
    """Parses the uses of a repeatable `--option name=value`."""
    found: dict[str, str] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name or not equals:
            raise UserError(f"{option} must have the form name=value, unlike {setting!r}")
        if name in found:
            raise UserError(f"{option} gives {name!r} twice")
        found[name] = value
    return found
