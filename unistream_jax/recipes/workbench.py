"""One training stage, opened up for a notebook."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import UserError
from unistream_jax.folders import is_finished
from unistream_jax.layers.network import Head
from unistream_jax.locations import locate
from unistream_jax.losses.objective import Forward
from unistream_jax.losses.term import Term
from unistream_jax.recipes.experiment import Experiment, Run
from unistream_jax.recipes.extra_terms import Loss, extended_objective, init_heads, with_terms
from unistream_jax.recipes.import_export import ExportStage
from unistream_jax.recipes.model_stage import LearningStage
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.train.feed import Feed
from unistream_jax.train.summaries import read_metrics
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.model_folder import ModelFolder

_OWN = "custom loss"  # No term of a stage has this name.


@dataclass(frozen=True)
class Trial:
    """A finished run of a workbench's stage, under the name `name`."""

    run: Run
    name: str
    _origin: Experiment

    @property
    def log(self) -> list[dict[str, float]]:
        """The logged metrics, one dict for each logged step."""
        return read_metrics(self.run.folder(self.name))

    @property
    def model(self) -> Path:
        """The path of its model folder."""
        return self.run.output(self.name)

    def export(self, folder: str | PathLike[str] | None = None) -> Path:
        """Exports the model as its experiment would, heads included, and returns the folder.

        The default folder is `export` in the trial's own, which is written once.
        """
        exports = [x for x in self._origin.stages if isinstance(x, ExportStage)]
        stage = replace(exports[-1], model=self.name) if exports else ExportStage(model=self.name)
        stages = (*self._origin.stages, self.run.experiment[self.name])
        run = replace(self.run, experiment=replace(self._origin, stages=stages))
        target = self.run.folder(self.name) / "export" if folder is None else locate(folder)
        if folder is not None or not is_finished(target):
            stage.assemble(run).save(target)
        return target


class Workbench:
    """Gives a stage's batches, forward pass and gradients, and trains it with custom losses.

    The earlier stages of `run` must be done.

    Attributes:
        stage: The stage's settings.
        start: The model that the stage starts from.
        objective: The stage's objective.
    """

    def __init__(self, run: Run, stage: str) -> None:
        stages = {x.name: x for x in run.experiment.stages if isinstance(x, LearningStage)}
        if stage not in stages:
            raise UserError(f"a workbench takes one of the stages {', '.join(stages)}")
        self.run, self.stage = run, stages[stage]
        self.start: ModelFolder = self.stage.initialized(run, self.stage.starting_point(run))
        self._learner = self.stage.learner(run, self.start)
        self.objective: Any = self._learner.objective

    @functools.cached_property
    @compilation_cache()
    def params(self) -> PyTree:
        """The weights that the stage starts from."""
        seed, device = self.run.seed(self.stage.name), jax.local_devices()[:1]
        trainer = Trainer(self._learner, self.stage.training, seed=seed, devices=device)
        return trainer.init_state().params

    @functools.cached_property
    def _feed(self) -> Feed:
        return self.stage.feed(self.run, self.start)

    @functools.cached_property
    def _constants(self) -> PyTree:
        return jax.tree.map(np.asarray, self._learner.constants)

    def batch(self, step: int = 0) -> PyTree:
        """Returns the batch that training sees at this step, as NumPy arrays."""
        return self._feed.training[step]

    @compilation_cache()
    def forward(self, batch: PyTree = None) -> Forward:
        """Returns the outputs and hidden states that a custom loss gets before training."""

        def arrays(params: PyTree, constants: PyTree, batch: PyTree) -> PyTree:
            seen = []

            def keep(*_: Any, forward: Forward) -> Term:
                seen.append(forward)
                return Term(np.float32(0), np.float32(1))  # type: ignore[arg-type]

            extended_objective(self.objective, {_OWN: keep})(params, constants, batch, key)
            teachers = {n: (x.outputs, x.hidden_states) for n, x in seen[0].teachers.items()}
            return seen[0].outputs, seen[0].hidden_states, teachers

        key, batch = jax.random.key(0), self.batch() if batch is None else batch
        outputs, states, teachers = jax.jit(arrays)(self.params, self._constants, batch)
        teachers = {name: Forward(*each) for name, each in teachers.items()}
        return Forward(outputs, states, teachers=teachers, key=key)

    @compilation_cache()
    def gradient(
        self, loss: Loss | str, batch: PyTree = None, heads: Mapping[str, Head] = {}
    ) -> PyTree:
        """Returns the gradient of a custom loss, or of one of the stage's own terms by name."""
        return jax.jit(jax.grad(self._mean(loss, heads)))(*self._arguments(heads, batch))

    def gradient_norms(
        self, loss: Loss | str, batch: PyTree = None, heads: Mapping[str, Head] = {}
    ) -> dict[str, float]:
        """Returns the norm of that gradient in each part of the model."""
        parts = jax.device_get(self.gradient(loss, batch, heads)).items()
        return {name: float(optax.tree.norm(part)) for name, part in parts}

    def train(
        self,
        steps: int | None = None,
        weights: dict[str, float] | None = None,
        heads: Mapping[str, Head] = {},
        **terms: Loss,
    ) -> Trial:
        """Runs the stage with these terms and heads added, in a folder named by what they compute.

        So the same call again resumes or returns at once, and an edited loss trains anew.
        """
        training = replace(self.stage.training, steps=steps or self.stage.training.steps)
        stage = replace(
            self.stage, training=training, loss_weights=self.stage.loss_weights | (weights or {})
        )
        stage = with_terms(stage, heads, **terms)
        settings = asdict(stage)
        del settings["jobs"], settings["training"]["profile_steps"]  # They never change a result.
        settings.pop("mel_folder", None)
        digest = hashlib.sha256(json.dumps(settings).encode())
        for loss in terms.values():
            traced = jax.jit(self._mean(loss, heads)).lower(*self._arguments(heads))
            digest.update(traced.as_text().encode())
        stage = replace(stage, name=f"{stage.name}_{digest.hexdigest()[:8]}")
        earlier = self.run.experiment.stages[: self.run.experiment.stages.index(self.stage)]
        experiment = replace(self.run.experiment, stages=(*earlier, stage))
        return Trial(run_experiment(experiment, self.run.workdir), stage.name, self.run.experiment)

    def _mean(self, loss: Loss | str, heads: Mapping[str, Head]) -> Any:
        name, objective = loss, self.objective
        if not isinstance(loss, str):
            name, objective = _OWN, extended_objective(objective, {_OWN: loss}, heads)
        return lambda *arguments: objective(*arguments, jax.random.key(0))[name].mean

    def _arguments(self, heads: Mapping[str, Head], batch: PyTree = None) -> tuple[PyTree, ...]:
        params = self.params | init_heads(heads, jax.random.key(0))
        return params, self._constants, self.batch() if batch is None else batch
