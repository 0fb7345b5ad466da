"""A job as a Kubernetes JobSet on GKE: one indexed Job with a pod for each host."""

import json
from typing import Any

from unistream_jax.cluster import container, shell
from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.job import RESTARTABLE, SECONDS_TO_SAVE, Job
from unistream_jax.cluster.membership import COORDINATOR, HOSTS, RANK
from unistream_jax.cluster.options import Launch, split_settings
from unistream_jax.errors import UserError

_Object = dict[str, Any]
_PORT = 8476
_ACCELERATOR_LABELS = {
    "l4": "nvidia-l4",
    "a100": "nvidia-tesla-a100",
    "a100-80gb": "nvidia-a100-80gb",
    "h100": "nvidia-h100-80gb",
    "h200": "nvidia-h200-141gb",
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}


class AlreadySubmittedError(UserError):
    """The cluster still holds a JobSet, running or ended, for this job."""


def manifest(job: Job, launch: Launch) -> _Object:
    metadata: _Object = {"name": job.label, "annotations": {"unistream/name": job.name}}
    if launch.namespace:
        metadata["namespace"] = launch.namespace
    if launch.queue:
        metadata["labels"] = {"kueue.x-k8s.io/queue-name": launch.queue}
    if job.hardware.kind == "tpu" and job.hardware.hosts > 1:  # A slice is one node pool.
        pool = "cloud.google.com/gke-nodepool"
        metadata["annotations"]["alpha.jobset.sigs.k8s.io/exclusive-topology"] = pool
    hopeless = {
        "name": "hopeless",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {
                "maxRestarts": launch.max_restarts,
                "restartStrategy": "BlockingRecreate",  # The old pods finish saving first.
                "rules": [hopeless],
            },
            "replicatedJobs": [
                {"name": "hosts", "replicas": 1, "template": {"spec": _indexed_job(job, launch)}}
            ],
        },
    }


def describe(job: Job, launch: Launch) -> str:
    return json.dumps(manifest(job, launch), indent=2)


def submit(job: Job, launch: Launch) -> str:
    where = f"jobset {job.label}" + (f" --namespace {launch.namespace}" if launch.namespace else "")
    try:
        # Not `apply`, which would leave a finished JobSet as it is and report success.
        shell.pipe_to(["kubectl", "create", "--filename", "-"], describe(job, launch))
    except UserError as error:
        if "AlreadyExists" not in str(error):
            raise
        raise AlreadySubmittedError(
            f"{job.workdir}: already has a JobSet; to start it again, run: kubectl delete {where}"
        ) from None
    return f"submitted JobSet {job.label}; watch it with: kubectl get {where}"


def mounts(launch: Launch) -> dict[str, str]:
    """Paths in the container, by volume claim."""
    paths = split_settings("--volume", launch.volume)
    if relative := [path for path in paths.values() if not path.startswith("/")]:
        raise UserError(f"--volume needs an absolute path to mount at, unlike {relative[0]!r}")
    return paths


def _indexed_job(job: Job, launch: Launch) -> _Object:
    # A counted failure exceeds the backoff limit, and the JobSet then restarts every pod.
    evicted = {
        "action": "Count",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    hopeless = {
        "action": "FailJob",
        "onExitCodes": {"operator": "NotIn", "values": sorted(RESTARTABLE)},
    }
    return {
        "completionMode": "Indexed",
        "completions": job.hardware.hosts,
        "parallelism": job.hardware.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [evicted, hopeless]},
        "template": {"spec": _pod(job, launch)},
    }


def _pod(job: Job, launch: Launch) -> _Object:
    # NCCL and the data workers need more shared memory than a container's 64 MB.
    volumes: dict[str, _Object] = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}}
    for claim, path in mounts(launch).items():
        volumes[path] = {"persistentVolumeClaim": {"claimName": claim}}
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    train = {
        "name": "train",
        "image": launch.image,
        "args": [container.pack(job)],
        "env": [
            {"name": COORDINATOR, "value": f"{job.label}-hosts-0-0.{job.label}:{_PORT}"},
            {"name": HOSTS, "value": str(job.hardware.hosts)},
            {"name": RANK, "valueFrom": {"fieldRef": {"fieldPath": index}}},
        ],
        "resources": _resources(job.hardware),
        "volumeMounts": [{"name": f"volume-{i}", "mountPath": p} for i, p in enumerate(volumes)],
    }
    labels = _node_labels(job.hardware) | split_settings("--node-selector", launch.node_selector)
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SECONDS_TO_SAVE,
        **({"serviceAccountName": launch.service_account} if launch.service_account else {}),
        "nodeSelector": labels,
        # Pools that are kept for those who ask, such as Spot ones, are tainted with their label.
        "tolerations": [
            {"key": key, "value": value, "effect": "NoSchedule"} for key, value in labels.items()
        ],
        "containers": [train],
        "volumes": [{"name": f"volume-{i}", **v} for i, v in enumerate(volumes.values())],
    }


def _resources(hardware: Hardware) -> _Object:
    if hardware.kind == "cpu":
        return {"requests": {"cpu": "2", "memory": "8Gi"}}
    resource = "google.com/tpu" if hardware.kind == "tpu" else "nvidia.com/gpu"
    return {"limits": {resource: str(hardware.chips_per_host)}}


def _node_labels(hardware: Hardware) -> dict[str, str]:
    if hardware.kind == "cpu":
        return {}
    accelerator = "tpu-v3-device" if hardware.name == "v3-8" else _ACCELERATOR_LABELS[hardware.chip]
    if hardware.kind == "gpu":
        return {"cloud.google.com/gke-accelerator": accelerator}
    return {
        "cloud.google.com/gke-tpu-accelerator": accelerator,
        "cloud.google.com/gke-tpu-topology": hardware.topology,
    }
