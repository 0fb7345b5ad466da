"""How a process learns its place among the hosts of a job."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unistream_jax.errors import UserError

COORDINATOR, HOSTS, RANK = "UNISTREAM_COORDINATOR", "UNISTREAM_HOSTS", "UNISTREAM_RANK"


@dataclass(frozen=True)
class Membership:
    coordinator: str  # The `host:port` of rank 0.
    hosts: int
    rank: int

    def __post_init__(self) -> None:
        address = re.fullmatch(r"\S+:([0-9]{1,5})", self.coordinator)
        if not address or not 0 < int(address[1]) < 2**16:
            raise UserError(f"{COORDINATOR} must have the form host:port, not {self.coordinator!r}")
        if not 0 <= self.rank < self.hosts:
            raise UserError(f"{RANK} must lie in 0..{self.hosts - 1}, not {self.rank}")

    def environment(self) -> dict[str, str]:
        return {COORDINATOR: self.coordinator, HOSTS: str(self.hosts), RANK: str(self.rank)}


def join_settings(environment: Mapping[str, str], has_tpus: bool) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a single host.

    JAX's detection is named only for a cluster that shows itself, since it may ask a server.
    """
    if member := membership(environment):
        loopback = member.coordinator.startswith(("127.", "localhost:"))
        return {
            "coordinator_address": member.coordinator,
            "num_processes": member.hosts,
            "process_id": member.rank,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": member.coordinator if loopback else None,
        }
    if environment.get(HOSTS):
        return None
    platforms = environment.get("JAX_PLATFORMS") or "tpu"
    if has_tpus and "tpu" in platforms.lower():
        return _on_tpus(environment)
    return _under_srun(environment)


def _on_tpus(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """GKE lists a slice's hosts. A TPU VM sets no variable, and only its metadata tells."""
    listed = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    if listed:
        several = "," in listed or environment.get("MEGASCALE_NUM_SLICES", "1") != "1"
        return {"cluster_detection_method": "gketpu"} if several else None
    if "TPU_SKIP_MDS_QUERY" in environment or environment.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        return None
    return {"cluster_detection_method": "gcetpu"}


def _under_srun(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """A batch script or an interactive shell is one task, however many its allocation has."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks == "1":
        return None
    # JAX would give each task one GPU, by its number on the node. That is right only where
    # several tasks see the same GPUs. An empty list leaves a task all that it sees.
    alone = tasks == environment.get("SLURM_STEP_NUM_NODES")
    bound = "SLURM_GPUS_PER_TASK" in environment or "," not in environment.get(
        "CUDA_VISIBLE_DEVICES", ","
    )
    whole = (alone or bound) and "JAX_LOCAL_DEVICE_IDS" not in environment
    return {"cluster_detection_method": "slurm", "local_device_ids": [] if whole else None}


def membership(environment: Mapping[str, str]) -> Membership | None:
    """Reads our own variables, or else Vertex AI's. None means a single host."""
    given = [name for name in (COORDINATOR, HOSTS, RANK) if environment.get(name)]
    if not given:
        spec = environment.get("CLUSTER_SPEC")
        return _from_vertex(spec) if spec else None
    if HOSTS in given and _number(environment, HOSTS, least=1) == 1:
        return None
    if missing := [name for name in (COORDINATOR, HOSTS, RANK) if name not in given]:
        raise UserError(f"{given[0]} is set, so {' and '.join(missing)} must be set too")
    hosts, rank = _number(environment, HOSTS, least=1), _number(environment, RANK, least=0)
    return Membership(environment[COORDINATOR], hosts, rank)


def _number(environment: Mapping[str, str], name: str, least: int) -> int:
    text = environment[name]
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {text!r}")
    return int(text)


def _from_vertex(text: str) -> Membership | None:
    """Ranks run through the worker pools in order. The first pool holds the one leader."""
    try:
        spec = json.loads(text)
        pools, task = spec["cluster"], spec["task"]
        addresses = [address for name in sorted(pools) for address in pools[name]]
        if len(addresses) <= 1:
            return None
        rank = addresses.index(pools[task["type"]][task["index"]])
        return Membership(addresses[0], len(addresses), rank)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"CLUSTER_SPEC does not describe Vertex AI worker pools ({error!r})"
        ) from None
