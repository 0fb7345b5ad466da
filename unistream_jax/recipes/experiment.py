"""An experiment is an ordered list of stages. Each one turns earlier outputs into its own."""

import abc
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.train.config import Parallelism


@dataclass(frozen=True, kw_only=True)
class Stage(abc.ABC):
    """Owns `<workdir>/<name>/`. It has finished once `output` exists there."""

    name: str
    output: ClassVar[str]

    @property
    def needs(self) -> tuple[str, ...]:
        """The earlier stages whose outputs this one reads."""
        return ()

    @abc.abstractmethod
    def run(self, run: "Run") -> None:
        """Writes the output whole or not at all. May be called again after an interruption."""


@dataclass(frozen=True, kw_only=True)
class DataStage(Stage):
    """A stage that reads a prepared data set: the folder `data`, or else the experiment's."""

    data: str = ""


@dataclass(frozen=True)
class Experiment:
    """`data` is a prepared data set's folder. Without one, the stage named `corpus` makes it."""

    stages: tuple[Stage, ...]
    data: str = ""
    seed: int = 0
    parallelism: Parallelism = Parallelism()

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**31:
            raise UserError(f"seed must lie in 0..{2**31 - 1}, not {self.seed}")
        earlier: set[str] = set()
        for stage in self.stages:
            if not stage.name.isidentifier() or stage.name in earlier:
                raise UserError(f"a stage's name must be one unique word, unlike '{stage.name}'")
            if missing := set(stage.needs) - earlier:
                raise UserError(f"'{stage.name}' needs '{min(missing)}', which is no earlier stage")
            earlier.add(stage.name)

    def __getitem__(self, name: str) -> Stage:
        return {stage.name: stage for stage in self.stages}[name]


@dataclass(frozen=True)
class Run:
    """An experiment in a work folder."""

    experiment: Experiment
    workdir: Path

    def folder(self, stage: str) -> Path:
        return self.workdir / stage

    def output(self, stage: str) -> Path:
        return self.folder(stage) / self.experiment[stage].output

    def given_data(self, stage: DataStage) -> str:
        """The folder that the user named, or nothing where the `corpus` stage makes the data."""
        given = stage.data or self.experiment.data
        if not given and all(other.name != "corpus" for other in self.experiment.stages):
            raise UserError("this experiment needs --data, a folder made by `unistream prepare`")
        return given

    def data(self, stage: DataStage) -> DataSet:
        return DataSet(self.given_data(stage) or self.output("corpus"))
