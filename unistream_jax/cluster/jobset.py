"""A job as a Kubernetes JobSet on GKE: one indexed Job with a pod for each host."""

import json
from dataclasses import replace
from typing import Any

from unistream_jax.cluster import container, gpudirect
from unistream_jax.cluster import job as shell
from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.job import RESTARTABLE, SECONDS_TO_SAVE, Job
from unistream_jax.cluster.membership import COORDINATOR, HOSTS, RANK
from unistream_jax.cluster.options import Launch, split_settings
from unistream_jax.errors import UserError
from unistream_jax.progress import say

_Object = dict[str, Any]
_PORT = 8476
_TRAIN = "train"
_GPU_LABEL = "cloud.google.com/gke-accelerator"
_XPK_GPU_TAINT = {"user-workload": "true"}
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


def for_cluster(hardware: Hardware, launch: Launch) -> Launch:
    """Says what the job assumes about the nodes, and gives up GPUDirect where they lack it."""
    if hardware.kind == "tpu" and hardware.chips_per_host == 8 and not launch.hosts:
        say(f"{hardware.name} asks for one host of 8 chips; on a cluster of xpk, add --hosts 2")
    offered = _offered_network(hardware, launch)
    fast = gpudirect.chosen(offered, launch)
    slow = "the hosts will talk over the slow pod network"
    if offered and not fast and launch.gpu_networks != gpudirect.OFF:
        say(f"warning: {slow}; for {offered.name}, give --gpu-sidecar IMAGE")
    if fast and not launch.dry_run and gpudirect.is_missing(fast):
        lack = f"the cluster lacks some of {fast.name}'s networks {','.join(fast.networks)}"
        advice = "give their names with --gpu-networks"
        if launch.gpu_networks or launch.gpu_sidecar:
            raise UserError(f"{lack}; {advice}")
        say(f"warning: {lack}, so {slow}; {advice}")
        return replace(launch, gpu_networks=gpudirect.OFF)
    return launch


def mounts(launch: Launch) -> dict[str, str]:
    """Returns the paths in the container, by volume claim."""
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
        "onExitCodes": {
            "containerName": _TRAIN,
            "operator": "NotIn",
            "values": sorted(RESTARTABLE),
        },
    }
    return {
        "completionMode": "Indexed",
        "completions": job.hardware.hosts,
        "parallelism": job.hardware.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [evicted, hopeless]},
        "template": _pod(job, launch),
    }


def _pod(job: Job, launch: Launch) -> _Object:
    fast = gpudirect.chosen(_offered_network(job.hardware, launch), launch)
    # NCCL and the data workers need more shared memory than a container's 64 MB.
    mounted: dict[str, _Object] = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}}
    mounted |= _host_volumes(fast.host_paths if fast else {})
    for claim, path in mounts(launch).items():
        mounted[path] = {"persistentVolumeClaim": {"claimName": claim}}
    volumes: list[_Object] = []
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    train = {
        "name": _TRAIN,
        "image": launch.image,
        "args": [container.pack(job, fast.script if fast else "")],
        "env": [
            {"name": COORDINATOR, "value": f"{job.label}-hosts-0-0.{job.label}:{_PORT}"},
            {"name": HOSTS, "value": str(job.hardware.hosts)},
            {"name": RANK, "valueFrom": {"fieldRef": {"fieldPath": index}}},
            *_variables(fast.environment if fast else {}),
        ],
        "resources": _resources(job.hardware),
        "volumeMounts": _mount(mounted, volumes),
    }
    labels = _node_selector(job.hardware, launch)
    # Pools that are kept for those who ask, such as Spot ones, are tainted with their label.
    taints = labels | (_XPK_GPU_TAINT if fast else {})
    sidecars = [_sidecar(fast.sidecar, launch, volumes)] if fast and fast.sidecar else []
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SECONDS_TO_SAVE,
        **({"serviceAccountName": launch.service_account} if launch.service_account else {}),
        "nodeSelector": labels,
        "tolerations": [{"key": k, "value": v, "effect": "NoSchedule"} for k, v in taints.items()],
        **({"initContainers": sidecars} if sidecars else {}),
        "containers": [train],
        "volumes": [{"name": f"volume-{i}", **volume} for i, volume in enumerate(volumes)],
    }
    return {**({"metadata": {"annotations": fast.annotations}} if fast else {}), "spec": spec}


def _sidecar(sidecar: gpudirect.Sidecar, launch: Launch, volumes: list[_Object]) -> _Object:
    return {
        "name": sidecar.name,
        "image": launch.gpu_sidecar,
        "restartPolicy": "Always",  # Such an init container runs until training has ended.
        "command": list(sidecar.command),
        "env": _variables(sidecar.environment),
        "securityContext": {"capabilities": {"add": list(sidecar.capabilities)}},
        "volumeMounts": _mount(_host_volumes(sidecar.host_paths), volumes),
    }


def _variables(environment: dict[str, str]) -> list[_Object]:
    return [{"name": name, "value": value} for name, value in environment.items()]


def _host_volumes(paths: dict[str, str]) -> dict[str, _Object]:
    return {inside: {"hostPath": {"path": outside}} for inside, outside in paths.items()}


def _mount(wanted: dict[str, _Object], volumes: list[_Object]) -> list[_Object]:
    """Returns a container's mounts, and adds to the pod's `volumes` those that it lacks."""
    volumes += [volume for volume in wanted.values() if volume not in volumes]
    return [{"name": f"volume-{volumes.index(v)}", "mountPath": path} for path, v in wanted.items()]


def _offered_network(hardware: Hardware, launch: Launch) -> gpudirect.GpuDirect | None:
    return gpudirect.possible(hardware, _node_selector(hardware, launch).get(_GPU_LABEL, ""))


def _node_selector(hardware: Hardware, launch: Launch) -> dict[str, str]:
    return _node_labels(hardware) | split_settings("--node-selector", launch.node_selector)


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
        return {_GPU_LABEL: accelerator}
    return {
        "cloud.google.com/gke-tpu-accelerator": accelerator,
        "cloud.google.com/gke-tpu-topology": hardware.topology,
    }
