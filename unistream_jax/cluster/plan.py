"""What an experiment would need on some hardware, worked out without any."""

import math
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
from jax.sharding import AbstractDevice
from jaxtyping import PyTree

from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.plan_compile import (
    CompiledStep,
    Transfer,
    compile_only_devices,
    compile_step,
)
from unistream_jax.cluster.recipe import Comparison, compare_with_recipe, fit_to_hardware
from unistream_jax.errors import UserError
from unistream_jax.folders import has_signature, not_ours
from unistream_jax.layers.execution import compute_dtype, native_precision
from unistream_jax.pages.text import text_table
from unistream_jax.progress import duration, say
from unistream_jax.recipes.experiment import DryRun, Experiment, TrainingStage
from unistream_jax.train.chips import CHIPS, peak_flops
from unistream_jax.train.costs import estimate_memory, step_flops
from unistream_jax.train.mesh import (
    Devices,
    abstract_mesh,
    device_bytes,
    is_split,
    mesh_shape,
    split_axes,
)
from unistream_jax.train.process import DEVICE_MEMORY_SHARE
from unistream_jax.train.trainer import Trainer

_LARGE_SHARE = 0.005  # Of a stage's parameters, for an array to be listed.
_LISTED_ARRAYS = 8


@dataclass(frozen=True)
class ArrayPlan:
    name: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # The mesh axes that split each dimension.
    device_bytes: int


@dataclass(frozen=True)
class StagePlan:
    """One stage's needs. All but `compiled` is an estimate, and bytes are those of one device."""

    name: str
    trained_parameters: int
    fixed_parameters: int
    arrays: list[ArrayPlan]
    whole_weights: bool
    memory: dict[str, int]
    flops_per_step: float
    collective_bytes: float
    seconds: dict[str, float]  # Of a step's compute, communication and input, which overlap.
    bottleneck: str
    seconds_per_step: float
    steps: int
    has_transformer: bool
    compiled: CompiledStep | None = None


@dataclass(frozen=True)
class Plan:
    hardware: str
    hosts: int
    cores_per_host: int
    mesh: dict[str, int]
    usable_bytes: float  # Per device.
    mfu: float
    recipe: Comparison
    stages: list[StagePlan]

    def require_fit(self) -> None:
        for stage in self.stages:
            needed = stage.compiled.memory_bytes if stage.compiled else sum(stage.memory.values())
            if needed > self.usable_bytes:
                remat = f"{stage.name}.training.remat=full, " * stage.has_transformer
                raise UserError(
                    f"{stage.name} needs about {needed / 1e9:.1f} GB a device, and {self.hardware} "
                    f"gives {self.usable_bytes / 1e9:.1f}; try {remat}"
                    f"{stage.name}.training.accumulation=2, parallelism.fsdp=all, "
                    f"parallelism.weights=sharded or {stage.name}.lora.rank=16"
                )


def plan_experiment(
    experiment: Experiment,
    hardware: Hardware,
    mfu: float,
    compile_steps: bool = False,
    hlo_folder: Path | None = None,
) -> Plan:
    """Plans the experiment as the launcher would submit it."""
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu is a share between 0 and 1, not {mfu}")
    files = {
        s.name: hlo_folder and hlo_folder / f"{s.name}.hlo" for s in experiment.training_stages
    }
    for file in filter(None, files.values()):
        if file.exists() and not has_signature(file, b"HloModule "):
            raise not_ours(file)
    devices = compile_only_devices(hardware) if compile_steps else None
    run = DryRun(fit_to_hardware(experiment, hardware).resolved())
    hardware = hardware.with_cpu_devices(experiment.parallelism.cpu_devices)
    if hardware.kind == "cpu":  # This machine's, shared by all devices.
        usable = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / hardware.devices
        peak, kind = peak_flops(jax.devices("cpu")[0]) / hardware.devices, "cpu"
    else:
        chip = CHIPS[hardware.chip]
        usable, peak = DEVICE_MEMORY_SHARE * chip.gigabytes * 1e9, chip.teraflops * 1e12
        kind = chip.kinds[0]
    shape = mesh_shape(experiment.parallelism, hardware.devices, hardware.fast_devices)
    mesh = abstract_mesh(shape, AbstractDevice(kind, None, hardware.kind))

    def dry_run(stage: TrainingStage, on: Devices) -> tuple[Trainer, PyTree]:
        if stage.training.precision == "auto" and hardware.kind != "cpu":
            training = replace(stage.training, precision=native_precision(hardware.kind))
            stage = replace(stage, training=training)
        return stage.dry_run(run, on)

    stages = []
    for stage in run.experiment.training_stages:
        plan = _plan_stage(stage, run, *dry_run(stage, mesh), hardware, mfu * peak)
        if devices:
            say(f"{stage.name}: compiling for {hardware.name}")
            compiled = compile_step(*dry_run(stage, devices), hardware, files[stage.name])
            plan = replace(plan, compiled=compiled)
        stages.append(plan)
    recipe, cores = compare_with_recipe(run.experiment), hardware.cores_per_host
    return Plan(hardware.name, hardware.hosts, cores, shape, usable, mfu, recipe, stages)


def _plan_stage(
    stage: TrainingStage,
    run: DryRun,
    trainer: Trainer,
    batch: PyTree,
    hardware: Hardware,
    device_speed: float,
) -> StagePlan:
    state, flops = trainer.abstract_state, step_flops(trainer, batch)
    trained, fixed = _count(state.trainable), _count((state.frozen, trainer.abstract_constants))
    arrays = [
        ArrayPlan(name, x.shape, tuple("+".join(a) or None for a in split_axes(x)), device_bytes(x))
        for name, x in (state.trainable | state.frozen).items()
        if x.size >= _LARGE_SHARE * trained
    ]
    arrays.sort(key=lambda array: -math.prod(array.shape))
    transfers = _step_transfers(trainer)
    seconds = {
        "compute": flops / (device_speed * hardware.devices),
        "communication": sum(transfer.seconds(hardware) for transfer in transfers),
        "input": stage.input_seconds(run) / (hardware.hosts * hardware.cores_per_host),
    }
    bottleneck = max(seconds, key=seconds.__getitem__)
    return StagePlan(
        name=stage.name,
        has_transformer=stage.has_transformer,
        trained_parameters=trained,
        fixed_parameters=fixed,
        arrays=arrays,
        whole_weights=trainer.whole_weights,
        memory=estimate_memory(trainer, batch),
        flops_per_step=flops,
        collective_bytes=sum(transfer.bytes for transfer in transfers),
        seconds=seconds,
        bottleneck=bottleneck,
        seconds_per_step=seconds[bottleneck],
        steps=stage.training.last_step,
    )


def _step_transfers(trainer: Trainer) -> list[Transfer]:
    """Returns the transfers of weights and gradients, without those of tensor parallelism."""
    state, (data, fsdp, tensor) = trainer.abstract_state, trainer.mesh.shape.values()
    each = compute_dtype(trainer.config.precision).itemsize / tensor

    def split_bytes(tree: PyTree) -> float:
        return each * sum(x.size for x in jax.tree.leaves(tree) if is_split(x, "fsdp"))

    split = split_bytes(state.trainable)
    unsplit = each * sum(x.size for x in state.trainable.values()) - split
    passes = 1 if trainer.whole_weights and tensor == 1 else 2
    gathers = passes * trainer.gathered_bytes + split_bytes(trainer.abstract_constants)
    transfers = [
        Transfer(gathers + split, fsdp, fsdp * tensor),
        Transfer(2 * split / fsdp, data, trainer.mesh.size),
        Transfer(2 * unsplit, data * fsdp, trainer.mesh.size),
    ]
    parts = trainer.config.accumulation
    return [t._replace(bytes=parts * t.bytes) for t in transfers if t.devices > 1]


def _count(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def describe(plan: Plan) -> str:
    """Returns a plan as text."""
    mesh = " x ".join(f"{axis} {size}" for axis, size in plan.mesh.items())
    seconds = sum(stage.steps * stage.seconds_per_step for stage in plan.stages)
    return "\n\n".join(
        [
            f"{plan.hardware}: {plan.hosts} host(s) of {plan.cores_per_host} cores, mesh {mesh}, "
            f"{_bytes(plan.usable_bytes)} usable on each device",
            plan.recipe.table(),
            *("\n".join(_stage_lines(stage, plan)) for stage in plan.stages),
            f"All training: about {duration(seconds)}, without encoding the audio",
        ]
    )


def _stage_lines(stage: StagePlan, plan: Plan) -> Iterator[str]:
    trained, fixed = stage.trained_parameters, stage.fixed_parameters
    yield f"{stage.name}: {trained:,} trained parameters, {fixed:,} fixed parameters"
    arrays = (
        (x.name, str(x.shape), f"P{x.axes}", _bytes(x.device_bytes))
        for x in stage.arrays[:_LISTED_ARRAYS]
    )
    yield _table(arrays, "largest arrays", "shape", "sharding", "per device")
    if plan.mesh["fsdp"] > 1:
        kept = "whole on each device" if stage.whole_weights else "gathered a layer at a time"
        yield f"  weights and teachers in the step: {kept}"
    yield f"  estimated memory per device: {_bytes(sum(stage.memory.values()))}"
    yield _table((use, _bytes(size)) for use, size in stage.memory.items() if size)
    yield (
        f"  estimated work per step: {stage.flops_per_step:.2e} FLOPs at {plan.mfu:.0%} MFU, and "
        f"{_bytes(stage.collective_bytes)} of collectives per device\n"
        f"  estimated step: {_milliseconds(stage.seconds_per_step)}, and "
        f"{duration(stage.steps * stage.seconds_per_step)} for {stage.steps:,} steps; "
        f"the bottleneck is {stage.bottleneck}"
    )
    yield _table((use, _milliseconds(time)) for use, time in stage.seconds.items() if time)
    if step := stage.compiled:
        moved = step.collective_bytes
        sizes = {"memory": step.memory_bytes, "all collectives": sum(moved.values()), **moved}
        yield f"  compiled by XLA into {step.kernels:,} kernels, per device and step:"
        yield _table((use, _bytes(size)) for use, size in sizes.items())
        yield (
            f"  estimated from the compiled schedule: {_milliseconds(step.seconds)} a step, of "
            f"which {step.exposed_seconds / step.seconds:.1%} waits for collectives"
        )


def _table(rows: Iterable[Sequence[str]], *header: str) -> str:
    return textwrap.indent(text_table(header, rows), "    ")


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds >= 0.001 else 3}f} ms"


def _bytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.2f} MB"
