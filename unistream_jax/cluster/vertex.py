"""Submits jobs to Vertex AI through XManager."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

from unistream_jax.cluster import container
from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.job import Job, xmanager
from unistream_jax.cluster.options import Launch
from unistream_jax.errors import UserError, first_line

# XManager's name for a chip, and the counts per host that it maps to a real machine type.
_RESOURCES = {"l4": ("l4_24th", (1, 2, 4, 8)), "a100": ("a100", (1, 2, 4, 8, 16))}
_LONGEST_TITLE = 100  # Vertex AI allows 128 characters, and XManager appends its ids.
_DAYS, _DISK_GB = 30, 500  # Vertex AI's own defaults are 7 days and 100 GB.


def requirements(hardware: Hardware) -> dict[str, int] | None:
    """Returns what each host asks XManager for, or None if it cannot request the hardware."""
    if hardware.kind == "cpu":
        return {"cpu": 16}
    if hardware.name == "v3-8":
        return {"tpu_v3": hardware.devices}
    resource, counts = _RESOURCES.get(hardware.chip, ("", ()))
    if hardware.chips_per_host not in counts:
        return None
    # One L4 comes with 4 to 32 CPUs, and XManager would take the fewest.
    cpus = {"cpu": hardware.cores_per_host} if hardware.chip == "l4" else {}
    return {resource: hardware.chips_per_host} | cpus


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


def limits(hardware: Hardware, launch: Launch) -> dict[str, int]:
    """Returns the limits that XManager has no setting for."""
    disk = launch.disk_gb or (0 if hardware.kind == "tpu" else _DISK_GB)
    timeout = {"timeout_seconds": (launch.max_days or _DAYS) * 24 * 3600}
    return timeout | ({"boot_disk_size_gb": disk} if disk else {})


def describe(job: Job, launch: Launch) -> str:
    pools, shared = worker_pools(job, launch.image), limits(job.hardware, launch)
    return json.dumps({name: pool | shared for name, pool in pools.items()}, indent=2)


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


def submit(jobs: Sequence[Job], launch: Launch) -> None:
    if not os.environ.get("GOOGLE_CLOUD_BUCKET_NAME"):
        raise UserError("set GOOGLE_CLOUD_BUCKET_NAME to a bucket where XManager may stage files")
    groups = [job_group(job, launch.image) for job in jobs]
    title, region = launch.name[:_LONGEST_TITLE], launch.region
    cloud, xm_local = xmanager("cloud.vertex"), xmanager("xm_local")
    try:
        cloud.set_default_client(cloud.Client(location=region) if region else cloud.Client())
        with (
            _limited(cloud.aiplatform, **limits(jobs[0].hardware, launch)),
            xm_local.create_experiment(experiment_title=title) as experiment,
        ):
            for group in groups:
                experiment.add(group)
    except Exception as error:  # Credentials, quota and permissions each have their own kinds.
        raise UserError(f"Vertex AI: {first_line(error)}") from error


def _limited(
    aiplatform: Any, timeout_seconds: int, boot_disk_size_gb: int = 0
) -> contextlib.AbstractContextManager[Any]:
    """Adds these settings to each custom job that XManager submits meanwhile."""

    class CustomJob(aiplatform.CustomJob):
        def submit(self, **options: Any) -> None:
            for pool in self.job_spec.worker_pool_specs if boot_disk_size_gb else ():
                pool.disk_spec = {
                    "boot_disk_type": "pd-ssd",
                    "boot_disk_size_gb": boot_disk_size_gb,
                }
            # JAX cannot take a restarted host back, so all start again together.
            super().submit(timeout=timeout_seconds, restart_job_on_worker_restart=True, **options)

    return mock.patch.object(aiplatform, "CustomJob", CustomJob)
