"""Chooses a back end, checks a launch's jobs before they queue, and submits them."""

import asyncio
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from unistream_jax.cluster import jobset, local, slurm, vertex
from unistream_jax.cluster.hardware import Hardware, parse_hardware
from unistream_jax.cluster.job import Job, folder_name, sweep_points
from unistream_jax.cluster.options import Launch, Target, split_settings
from unistream_jax.cluster.recipe import compare_with_recipe, fit_to_hardware, fitting_overrides
from unistream_jax.errors import UserError
from unistream_jax.folders import is_finished
from unistream_jax.locations import is_remote, locate
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import DataStage, Experiment, Run
from unistream_jax.recipes.overrides import load_experiment

# Named platforms make a missing driver an error, where JAX would train on the CPU instead.
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_MOST_DAYS_OR_GB = 64_000
_BACK_ENDS = {"local": local, "vertex": vertex, "gke": jobset, "slurm": slurm}
_CONTAINER_TARGETS = ("vertex", "gke")
_OWN_OPTIONS = {
    "slurm": ("sbatch",),
    "vertex": ("region", "max_days", "disk_gb"),
    "gke": (
        *("namespace", "service_account", "queue", "node_selector", "volume"),
        *("gpu_networks", "gpu_sidecar"),
    ),
}


def run_launch(launch: Launch) -> int:
    """Returns the exit status: that of the jobs if they run here, else 0 once they are queued."""
    if launch.max_restarts < 0:
        raise UserError(f"--max-restarts must be at least 0, not {launch.max_restarts}")
    for name in ("max_days", "disk_gb"):
        if (value := getattr(launch, name)) is not None and not 0 < value <= _MOST_DAYS_OR_GB:
            option = f"--{name.replace('_', '-')}"
            raise UserError(f"{option} must lie in 1..{_MOST_DAYS_OR_GB}, not {value}")
    hardware = parse_hardware(launch.hardware or "cpu", launch.hosts)
    target = _choose_target(launch, hardware)
    launch = replace(launch, name=launch.name or launch.experiment.stem)
    jobs, names = [], dict[str, list[str]]()  # A sweep's points with one recipe share its table.
    for point in _jobs(launch, hardware):
        job, recipe = _checked(point, launch, target)
        jobs.append(job)
        names.setdefault(recipe, []).append(job.name)
    if target in _CONTAINER_TARGETS and not launch.image:
        launch = replace(launch, image=_placeholder_image(launch, hardware))
    descriptions = [_BACK_ENDS[target].describe(job, launch) for job in jobs]  # These may refuse.
    if target == "gke":
        launch = jobset.for_cluster(hardware, launch)
    for recipe in filter(None, names):
        say(f"{', '.join(names[recipe])}:\n{recipe}")
    if launch.xm and target == "gke":
        say(f"XManager cannot launch {hardware.name} on GKE, so it goes to kubectl as a JobSet")
    if launch.xm and target == "slurm":
        say("XManager has no Slurm executor, so the job goes to sbatch")
    if launch.dry_run:
        print(*descriptions, sep="\n")
        return 0
    return _submit(jobs, launch, target)


def _jobs(launch: Launch, hardware: Hardware) -> Iterator[Job]:
    if not launch.workdir:
        raise UserError("--workdir is empty")
    environment = split_settings("--env", launch.env)
    if bad := [name for name in environment if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)]:
        raise UserError(f"--env: {bad[0]!r} is not the name of an environment variable")
    if launch.hardware or hardware.hosts > 1:
        environment.setdefault("JAX_PLATFORMS", _JAX_PLATFORMS[hardware.kind])
    whole = Job(
        name=launch.name,
        experiment=launch.experiment.absolute(),
        workdir=_absolute(launch.workdir),
        data=launch.data and _absolute(launch.data),
        overrides=launch.overrides,
        hardware=hardware,
        environment=environment,
    )
    for point in sweep_points(split_settings("--sweep", launch.sweep)):
        folder = folder_name(point)
        yield replace(
            whole,
            name=f"{whole.name}/{folder}" if point else whole.name,
            workdir=f"{whole.workdir}/{folder}" if point else whole.workdir,
            overrides=whole.overrides + point,
        )


def _absolute(location: str) -> str:
    return location.rstrip("/") if is_remote(location) else str(locate(location).absolute())


def _placeholder_image(launch: Launch, hardware: Hardware) -> str:
    accelerator = "cuda12" if hardware.kind == "gpu" else hardware.kind
    advice = (
        "the job needs --image IMAGE; make one with: "
        f"docker build --build-arg ACCELERATOR={accelerator} --tag IMAGE --push ."
    )
    if not launch.dry_run:
        raise UserError(advice)
    say(advice)
    return "IMAGE"


def _submit(jobs: Sequence[Job], launch: Launch, target: Target) -> int:
    if target == "local" and launch.xm:
        return asyncio.run(local.run_through_xmanager(launch.name, jobs))
    if target == "local":
        return asyncio.run(local.run_in_turn(jobs, local.start_in_place))
    if target == "vertex":
        vertex.submit(jobs, launch)
        return 0
    status = 0
    for job in jobs:
        try:
            print(_BACK_ENDS[target].submit(job, launch), flush=True)
        except jobset.AlreadySubmittedError as error:  # A sweep's new points still go in.
            say(f"error: {error}")
            status = 1
    return status


def _choose_target(launch: Launch, hardware: Hardware) -> Target:
    on_vertex = vertex.requirements(hardware) is not None
    target: Target = launch.target or "local"
    if launch.xm and not launch.target and hardware.kind != "cpu":
        target = "vertex" if on_vertex else "gke"
    if target == "vertex" and not on_vertex:
        raise UserError(f"XManager cannot request {hardware.name} on Vertex AI; use --target gke")
    if target == "slurm" and hardware.kind == "tpu":
        raise UserError(f"Slurm cannot request {hardware.name}; use --target gke")
    if target == "local" and hardware.kind != "cpu" and hardware.hosts > 1:
        raise UserError(
            f"{hardware.name} on {hardware.hosts} hosts cannot run on this one machine; "
            "choose a cluster with --target"
        )
    for owner, options in _OWN_OPTIONS.items():
        if owner != target and (given := [name for name in options if getattr(launch, name)]):
            raise UserError(f"--{given[0].replace('_', '-')} is for --target {owner}, not {target}")
    return target


def _check_reachable(location: str, launch: Launch, target: Target) -> None:
    """A container sees none of this machine's files, and its own vanish with it."""
    if target not in _CONTAINER_TARGETS or is_remote(location):
        return
    path = PurePosixPath(posixpath.normpath(location))
    if not any(path.is_relative_to(mount) for mount in jobset.mounts(launch).values()):
        other = ", or a path in a --volume" if target == "gke" else ""
        raise UserError(
            f"{location}: a job on {target} cannot use this folder; give a gs:// URL{other}"
        )


def _checked(job: Job, launch: Launch, target: Target) -> tuple[Job, str]:
    """Finds the mistakes that would otherwise show only after a wait in the queue.

    Returns the job, with batches that are large enough for its hardware, and a description of it.
    """
    _check_reachable(job.workdir, launch, target)
    experiment = load_experiment(job.experiment, job.overrides)
    own_data = [stage.data for stage in experiment.stages if isinstance(stage, DataStage)]
    for data in filter(None, [job.data or experiment.data, *own_data]):
        _check_reachable(data, launch, target)
    notes = []
    if launch.hardware or launch.hosts:  # Otherwise it takes whatever devices it finds.
        hardware = job.hardware.with_cpu_devices(experiment.parallelism.cpu_devices)
        if added := fitting_overrides(experiment, hardware):
            job = replace(job, overrides=job.overrides + added)
            notes.append(
                f"Batches are too small for {hardware.devices} devices, "
                f"so the job gets {' '.join(added)}"
            )
        experiment = fit_to_hardware(experiment, hardware, _finished(experiment, job, target))
    if experiment.training_stages:
        notes.append(compare_with_recipe(experiment).table())
    return job, "\n".join(notes)


def _finished(experiment: Experiment, job: Job, target: Target) -> list[str]:
    """Returns the stages that need not fit, such as those that other hardware has trained."""
    stages = experiment.training_stages
    if target in _CONTAINER_TARGETS or is_remote(job.workdir):
        # The launcher may have no access to the folder. The job checks these as it starts.
        return [stage.name for stage in stages if stage.batch_multiple is not None]
    run = Run(experiment, Path(job.workdir))
    return [stage.name for stage in stages if is_finished(run.output(stage.name))]
