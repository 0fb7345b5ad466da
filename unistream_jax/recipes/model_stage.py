"""A training stage that adds networks to a model folder, or trains some of those in it."""

import abc
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import grain
import jax
from jaxtyping import PyTree

from unistream_jax.data.packing import Share
from unistream_jax.errors import UserError
from unistream_jax.folders import FolderFormat, write_whole
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import Run, TrainingStage
from unistream_jax.registry import part_type
from unistream_jax.schema import require_positive
from unistream_jax.threads import MAX_JOBS
from unistream_jax.train import hosts
from unistream_jax.train.feed import Feed, readers_for
from unistream_jax.train.loop import train
from unistream_jax.train.mesh import Devices
from unistream_jax.train.state import Learner
from unistream_jax.train.step import require_known_terms
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.model_folder import FORMAT, ModelFolder

Finish = Callable[[PyTree], PyTree]  # From trained parameters to a model folder's, by network.
_COUNTS = re.compile(r"(asr_token|speech|speaking)_errors|codes_in_use|code_perplexity")


@dataclass(frozen=True, kw_only=True)
class LearningStage(TrainingStage):
    """The base of stages that train a model and write a model folder.

    Attributes:
        loss_weights: Weights of loss terms by name, each in place of its default.
        jobs: Processes that build batches on each host. By default, enough for the accelerators.
    """

    loss_weights: dict[str, float] = field(default_factory=dict)
    jobs: int | None = None
    output: ClassVar[str] = "model"
    output_format: ClassVar[FolderFormat | None] = FORMAT

    @abc.abstractmethod
    def starting_point(self, run: Run) -> ModelFolder:
        """Returns this stage's parts, with the weights that earlier stages give them.

        A dry run calls this too, so it must not need data that is still to be made.
        """

    def initialized(self, run: Run, start: ModelFolder) -> ModelFolder:
        """Adds what only a real run can compute, such as statistics of the training data."""
        return start

    @abc.abstractmethod
    def learner(self, run: Run, start: ModelFolder) -> Learner:
        """Returns the model's initialisation and objective."""

    @abc.abstractmethod
    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        """Returns the batches, with only the rows of this host's `share`."""

    @abc.abstractmethod
    def blank_batch(self, start: ModelFolder) -> PyTree:
        """Returns a batch of the right shapes, made without data."""

    def adapted(self, learner: Learner, start: ModelFolder) -> tuple[Learner, Finish]:
        """Returns what is really trained, such as LoRA, and how its weights are then stored."""
        networks = start.networks
        return learner, lambda params: {name: params[name] for name in networks if name in params}

    def drawn[T](
        self, run: Run, sources: Mapping[str, T], batch: Callable[[T, tuple[int, ...]], PyTree]
    ) -> Feed:
        """Returns a feed that draws each batch from a split's source, with the key (seed, step).

        A source's `split`, if it has one, tells where its data is.
        """
        source, seed = sources["train"], run.seed(self.name)
        steps = grain.MapDataset.range(2**31)
        count = self.validation_batches if "validation" in sources else 0
        return Feed(
            steps.map(lambda step: batch(source, (seed, step))),
            [batch(sources["validation"], (seed, step)) for step in range(count)],
            readers=readers_for([source.split.folder] if hasattr(source, "split") else []),
        )

    def check(self, run: Run) -> None:
        if self.jobs is not None and not 0 <= self.jobs <= MAX_JOBS:
            raise UserError(f"{self.name}.jobs must lie in 0..{MAX_JOBS}, not {self.jobs}")
        if self.validation_batches < 0:
            raise UserError(f"{self.name}.validation_batches must not be below 0")
        for name in ("remat", "attention"):
            if getattr(self.training, name) != "auto" and not self.has_transformer:
                raise UserError(f"{self.name}.training.{name} has no effect on this stage's model")
        start = self.starting_point(run)
        for part in start.parts.values():
            part_type(part)  # Refuses now what could not be saved after training.
        learner = self.learner(run, start)
        if self.loss_weights:
            self._check_loss_weights(learner, self.blank_batch(start))

    def _check_loss_weights(self, learner: Learner, batch: PyTree) -> None:
        def terms(constants: PyTree, batch: PyTree) -> PyTree:
            key = jax.random.key(0)
            return learner.objective(learner.init(key), constants, batch, key)

        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (learner.constants, batch)
        )
        require_known_terms(self.loss_weights, jax.eval_shape(terms, *shapes), f"{self.name}.")
        for name, weight in self.loss_weights.items():
            if not math.isfinite(weight):
                raise UserError(f"{self.name}.loss_weights.{name} must be a number, not {weight}")
            if weight and _COUNTS.fullmatch(name):
                raise UserError(f"{self.name}.loss_weights.{name}: this count has no gradient")

    def run(self, run: Run) -> None:
        start = self.initialized(run, self.starting_point(run))
        trainer, finish = self._trainer(run, start, None)
        feed = self.feed(run, start, trainer.share)
        if feed.report and hosts.is_leader():
            report = json.dumps(feed.report, indent=2) + "\n"
            write_whole(run.folder(self.name) / "rows.json", report.encode())
        if workers := self._workers(run, feed, trainer.share):
            say(f"{self.name}: worker processes that build batches on each host: {workers}")
        state = train(trainer, replace(feed, workers=workers), run.folder(self.name))
        params, out = hosts.gather(state.params), run.output(self.name)
        data = tuple(sorted({*start.trained_on, *run.trained_on(self)}))
        hosts.on_leader(
            lambda: replace(start, params=start.params | finish(params), trained_on=data).save(out)
        )

    def _workers(self, run: Run, feed: Feed, share: Share) -> int:
        if self.jobs is not None:
            return self.jobs
        if jax.default_backend() == "cpu":  # The step itself needs the cores.
            return 0
        seconds = self.input_seconds(run) * len(share.shards) / share.total
        return feed.workers_that_fit(feed.workers_needed(seconds, self.training.last_step))

    def abstract_model(self, run: Run) -> ModelFolder:
        start = self.starting_point(run)
        return ModelFolder.abstract(start.parts, start.text)

    def dry_run(self, run: Run, devices: Devices) -> tuple[Trainer, PyTree]:
        start = self.starting_point(run)
        return self._trainer(run, start, devices)[0], self.blank_batch(start)

    def _trainer(self, run: Run, start: ModelFolder, devices: Devices) -> tuple[Trainer, Finish]:
        learner = self.learner(run, start)
        learner = replace(learner, loss_weights={**learner.loss_weights, **self.loss_weights})
        learner, finish = self.adapted(learner, start)
        parallelism, seed = run.experiment.parallelism, run.seed(self.name)
        return Trainer(learner, self.training, parallelism, seed, devices), finish


@dataclass(frozen=True, kw_only=True)
class ModelStage(LearningStage):
    """A stage whose batch has a single kind of row. `rows` is the batch size over all devices."""

    rows: int

    def __post_init__(self) -> None:
        require_positive(self, "rows")

    @property
    def batch_rows(self) -> dict[str, int]:
        return {"rows": self.rows}

    def with_more_rows(self, factor: int) -> Self:
        return replace(self, rows=factor * self.rows)
