"""Submits jobs to Vertex AI through XManager."""

import json
import os
from collections.abc import Sequence
from typing import Any

from unistream_jax.cluster import container
from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.job import Job
from unistream_jax.cluster.xm import xmanager
from unistream_jax.errors import UserError, first_line

# XManager's name for a chip, and the counts per host that it maps to a real machine type.
_RESOURCES = {
    "l4": ("l4_24th", (1, 2, 4, 8)),
    "a100": ("a100", (1, 2, 4, 8, 16)),
}
_LONGEST_TITLE = 100  # Vertex AI allows 128 characters, and XManager appends its ids.


def requirements(hardware: Hardware) -> dict[str, int] | None:
    """What each host asks XManager for. None where XManager cannot request the hardware."""
    if hardware.kind == "cpu":
        return {"cpu": 16}
    if hardware.name == "v3-8":
        return {"tpu_v3": hardware.devices}
    resource, counts = _RESOURCES.get(hardware.chip, ("", ()))
    return {resource: hardware.chips_per_host} if hardware.chips_per_host in counts else None


def worker_pools(job: Job, image: str) -> dict[str, dict[str, Any]]:
    """Vertex AI wants the leader in a pool of its own."""
    replicas = {"leader": 1, "workers": job.hardware.hosts - 1}
    return {
        name: {
            "image": image,
            "requirements": {**(requirements(job.hardware) or {}), "replicas": count},
            "args": [container.pack(job)],
        }
        for name, count in replicas.items()
        if count
    }


def describe(job: Job, image: str) -> str:
    return json.dumps(worker_pools(job, image), indent=2)


def job_group(job: Job, image: str) -> Any:
    xm, xm_local = xmanager("xm"), xmanager("xm_local")
    # The image is used where it lies. Packaging would pull it and push it to another registry.
    executable = xmanager("xm_local.executables").GoogleContainerRegistryImage
    pools = {
        name: xm.Job(
            executable(name=name, image_path=pool["image"]),
            xm_local.Vertex(xm.JobRequirements(**pool["requirements"])),
            args=pool["args"],
        )
        for name, pool in worker_pools(job, image).items()
    }
    return xm.JobGroup(**pools)


def submit(title: str, jobs: Sequence[Job], image: str, region: str) -> None:
    if not os.environ.get("GOOGLE_CLOUD_BUCKET_NAME"):
        raise UserError("set GOOGLE_CLOUD_BUCKET_NAME to a bucket where XManager may stage files")
    groups = [job_group(job, image) for job in jobs]
    cloud, xm_local = xmanager("cloud.vertex"), xmanager("xm_local")
    try:
        cloud.set_default_client(cloud.Client(location=region) if region else cloud.Client())
        with xm_local.create_experiment(experiment_title=title[:_LONGEST_TITLE]) as experiment:
            for group in groups:
                experiment.add(group)
    except Exception as error:  # Credentials, quota and permissions each have their own kinds.
        raise UserError(f"Vertex AI: {first_line(error)}") from error
