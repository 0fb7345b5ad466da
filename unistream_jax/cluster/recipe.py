"""Fits an experiment's batches to some hardware, and sets the recipe beside what will run."""

import textwrap
from collections.abc import Container
from dataclasses import dataclass
from typing import Self

from unistream_jax.cluster.hardware import Hardware
from unistream_jax.pages.text import text_table
from unistream_jax.recipes.experiment import BatchScaling, Experiment, TrainingStage
from unistream_jax.recipes.overrides import apply_overrides

_RULES = {
    "sqrt": "A batch k times as large takes 1/k of the steps at sqrt(k) times the learning rate. "
    "A GAN keeps its steps and its rate.",
    "steps": "A batch k times as large takes 1/k of the steps at the same learning rate.",
}


@dataclass(frozen=True)
class Schedule:
    rows: dict[str, int]  # The batch size of each part of a batch, by its setting's name.
    steps: int
    learning_rate: float

    @classmethod
    def of(cls, stage: TrainingStage) -> Self:
        return cls(stage.batch_rows, stage.training.last_step, stage.training.learning_rate)

    def cells(self, part: str) -> tuple[str, str, str]:
        return str(self.rows[part]), f"{self.steps:,}", f"{self.learning_rate:.3g}"


@dataclass(frozen=True)
class StageComparison:
    name: str
    adversarial: bool
    recipe: Schedule
    run: Schedule


@dataclass(frozen=True)
class Comparison:
    batch_scaling: BatchScaling
    stages: list[StageComparison]

    @property
    def changed(self) -> bool:
        return any(stage.recipe != stage.run for stage in self.stages)

    def table(self) -> str:
        """Returns a line for each part of each stage's batch, and the rule if any has changed."""
        others = "steps", "learning rate"
        header = "stage", "batch setting", "recipe: rows", *others, "will run: rows", *others
        rows = [
            (s.name + " (GAN)" * s.adversarial, part, *s.recipe.cells(part), *s.run.cells(part))
            for s in self.stages
            for part in s.run.rows
        ]
        rule = textwrap.wrap(_RULES[self.batch_scaling], 100) if self.changed else []
        return "\n".join([text_table(header, rows), *rule])


def fitting_overrides(experiment: Experiment, hardware: Hardware) -> tuple[str, ...]:
    """Enlarges each batch that does not divide over the devices. A user's multiples stand."""
    if experiment.batch_multiple > 1:
        return ()
    devices = _devices(experiment, hardware)
    return tuple(
        f"{stage.name}.batch_multiple={multiple}"
        for stage in experiment.training_stages
        if stage.batch_multiple is None
        and (multiple := experiment.least_multiple(stage, devices)) > 1
    )


def fit_to_hardware(
    experiment: Experiment, hardware: Hardware, finished: Container[str] = ()
) -> Experiment:
    """Returns the experiment as the launcher submits it, or refuses one that does not fit."""
    fitted = apply_overrides(experiment, fitting_overrides(experiment, hardware))
    fitted.check_fit(_devices(experiment, hardware), finished)
    return fitted


def compare_with_recipe(experiment: Experiment) -> Comparison:
    """Compares each training stage as written with what will run."""
    run = experiment.resolved()
    stages = [
        StageComparison(s.name, s.adversarial, Schedule.of(run.as_written(s)), Schedule.of(s))
        for s in run.training_stages
    ]
    return Comparison(run.batch_scaling, stages)


def _devices(experiment: Experiment, hardware: Hardware) -> int:
    return hardware.with_cpu_devices(experiment.parallelism.cpu_devices).devices
