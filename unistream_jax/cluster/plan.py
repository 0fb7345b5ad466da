"""What an experiment would need on some hardware, worked out without any."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import jax
from jaxtyping import PyTree

from unistream_jax.cluster.hardware import Hardware
from unistream_jax.cluster.plan_memory import device_bytes, estimate_memory
from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import Experiment, Rehearsal, TrainingStage
from unistream_jax.train.allocator import DEVICE_MEMORY_SHARE
from unistream_jax.train.chips import CHIPS, peak_flops
from unistream_jax.train.mesh import mesh_shape
from unistream_jax.train.trainer import Trainer

_LARGE_SHARE = 0.005  # Of a stage's parameters, for an array to be listed.


@dataclass(frozen=True)
class ArrayPlan:
    name: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # The mesh axis that splits each dimension.
    device_bytes: int


@dataclass(frozen=True)
class StagePlan:
    name: str
    trained_parameters: int
    fixed_parameters: int
    arrays: list[ArrayPlan]
    memory: dict[str, int]  # Bytes per device.
    flops_per_step: float
    seconds_per_step: float
    steps: int


@dataclass(frozen=True)
class Plan:
    hardware: str
    hosts: int
    mesh: dict[str, int]
    usable_bytes: float  # Per device.
    mfu: float
    stages: list[StagePlan]

    def require_fit(self) -> None:
        for stage in self.stages:
            if (needed := sum(stage.memory.values())) > self.usable_bytes:
                raise UserError(
                    f"{stage.name} needs about {needed / 1e9:.1f} GB a device, and {self.hardware} "
                    f"gives {self.usable_bytes / 1e9:.1f}; try {stage.name}.training.remat=full, "
                    f"{stage.name}.training.accumulation=2, parallelism.fsdp=all or "
                    f"{stage.name}.lora.rank=16"
                )


def plan_experiment(experiment: Experiment, hardware: Hardware, mfu: float) -> Plan:
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu is a share between 0 and 1, not {mfu}")
    hardware = hardware.with_cpu_devices(experiment.parallelism.cpu_devices)
    experiment.check_fit(hardware.devices)
    if hardware.kind == "cpu":  # This machine's, shared by all devices.
        usable = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / hardware.devices
        peak = peak_flops(jax.devices("cpu")[0]) / hardware.devices
    else:
        chip = CHIPS[hardware.chip]
        usable, peak = DEVICE_MEMORY_SHARE * chip.gigabytes * 1e9, chip.teraflops * 1e12
    run = Rehearsal(experiment.resolved())
    speed = mfu * peak * hardware.devices
    stages = [_plan_stage(s, run, hardware, speed) for s in run.experiment.training_stages]
    mesh = mesh_shape(experiment.parallelism, hardware.devices)
    return Plan(hardware.name, hardware.hosts, mesh, usable, mfu, stages)


def _plan_stage(
    stage: TrainingStage, run: Rehearsal, hardware: Hardware, speed: float
) -> StagePlan:
    def rehearse(**changes: Any) -> tuple[Trainer, PyTree, dict[str, int]]:
        changed = replace(stage, training=replace(training, **changes))
        trainer, batch = changed.rehearsal(run, hardware.devices)
        return trainer, batch, estimate_memory(trainer, batch)

    training, accelerated = stage.training, hardware.kind != "cpu"
    if accelerated and training.precision == "auto":
        training = replace(training, precision="bfloat16")
    try:  # cuDNN cannot be traced without a GPU; splash attention keeps the same arrays.
        fused = accelerated and training.attention != "xla"
        trainer, batch, memory = rehearse(attention="splash" if fused else "xla")
    except UserError:
        if training.attention != "auto":
            raise
        trainer, batch, memory = rehearse(attention="xla")

    state, flops = trainer.abstract_state, _flops(trainer, batch)
    trained, fixed = _count(state.trainable), _count((state.frozen, trainer.abstract_constants))
    arrays = [
        ArrayPlan(name, x.shape, _axes(x, trainer), device_bytes(x))
        for name, x in (state.trainable | state.frozen).items()
        if x.size >= _LARGE_SHARE * trained
    ]
    arrays.sort(key=lambda array: -math.prod(array.shape))
    return StagePlan(
        stage.name, trained, fixed, arrays, memory, flops, flops / speed, training.steps
    )


def _count(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _axes(array: jax.ShapeDtypeStruct, trainer: Trainer) -> tuple[str | None, ...]:
    return tuple(a if a and trainer.mesh.shape[a] > 1 else None for a in array.sharding.spec)


def _flops(trainer: Trainer, batch: PyTree) -> float:
    """The learner's own count of useful FLOPs, or else three times XLA's count of the forward."""
    if trainer.learner.work and (flops := float(jax.jit(trainer.learner.work)(batch).flops)):
        return flops
    given = trainer.abstract_state.params, trainer.abstract_constants
    params, constants = jax.tree.map(lambda x: x.update(sharding=None), given)
    forward: Any = jax.jit(trainer.learner.objective)
    return 3 * forward.lower(params, constants, batch, jax.random.key(0)).cost_analysis()["flops"]
