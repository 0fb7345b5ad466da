"""The stages that train Uni-Stream and its mean-flow student."""

import functools
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from typing import Self

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.data import costs
from unistream_jax.data.rejections import DataRequirement
from unistream_jax.data.shards import DataSet
from unistream_jax.data.share import Share
from unistream_jax.errors import UserError
from unistream_jax.layers.execution import cast_for_inference, compute_dtype
from unistream_jax.layers.language_model import TABLES
from unistream_jax.losses.mean_flow import MAX_STEPS, FlowTimes
from unistream_jax.recipes.experiment import DryRun, Run
from unistream_jax.recipes.model_stage import Finish, LearningStage, ModelStage
from unistream_jax.schema import require_positive, require_range
from unistream_jax.train import hosts
from unistream_jax.train.feed import Feed
from unistream_jax.train.lora import Adaptation, Lora
from unistream_jax.train.state import Learner
from unistream_jax.unistream import initialization
from unistream_jax.unistream.batches import AsrTask, Rows, Source, TtsTask, typical_batch
from unistream_jax.unistream.feed import (
    BranchSource,
    UniStreamFeeder,
    feed_of_rows,
    input_seconds,
    row_demand,
    training_stream,
)
from unistream_jax.unistream.layouts import Vocabulary
from unistream_jax.unistream.model import (
    LATENT_STATISTICS,
    HeadConfig,
    Sampling,
    UniStream,
    UniStreamConfig,
)
from unistream_jax.unistream.objective import DiffusionTraining, UniStreamObjective, batch_work
from unistream_jax.unistream.student import HeadDistillation, MeanFlowHead, MeanFlowHeadConfig
from unistream_jax.weights.model_folder import ModelFolder
from unistream_jax.weights.tensor_files import LazyTensor


@dataclass(frozen=True, kw_only=True)
class UniStreamStage(LearningStage):
    """Starts from the stage `start`, with a fresh optimiser.

    Where `start` holds a speech tokenizer alone, the network is either the architecture `model`,
    or the text model of the stage `backbone` with a new `head`.
    Each teacher is an earlier stage, and adds its task's distillation terms.
    """

    start: str
    model: UniStreamConfig | None = None
    backbone: str | None = None
    head: HeadConfig | None = None  # By default, VibeVoice's at the backbone's width.
    asr: AsrTask | None = None
    tts: TtsTask | None = None
    asr_teacher: str | None = None
    tts_teacher: str | None = None
    lora: Lora = Lora()
    diffusion: DiffusionTraining = DiffusionTraining()
    sampling: Sampling = Sampling()

    has_transformer = True
    derived = ("model.vocabulary", "model.special_tokens")

    def __post_init__(self) -> None:
        if not self.tasks:
            raise UserError("needs an asr or a tts task")
        if untrained := self.teachers.keys() - self.tasks.keys():
            raise UserError(f"has a teacher for {min(untrained)} but not the task")
        if (self.model and self.backbone) or (self.head and not self.backbone):
            raise UserError("takes either `model`, or `backbone` and perhaps `head`")
        if self.model and self.lora.rank:
            raise UserError("LoRA needs pretrained weights, and `model` starts from nothing")

    @property
    def tasks(self) -> dict[str, AsrTask | TtsTask]:
        return {name: task for name, task in (("asr", self.asr), ("tts", self.tts)) if task}

    @property
    def teachers(self) -> dict[str, str]:
        named = ("asr", self.asr_teacher), ("tts", self.tts_teacher)
        return {task: stage for task, stage in named if stage}

    @property
    def needs(self) -> tuple[str, ...]:
        backbone = [self.backbone] if self.backbone else []
        return (self.start, *backbone, *self._latents, *self.teachers.values())

    @property
    def _latents(self) -> list[str]:
        return [source.latents for task in self.tasks.values() for source in task.sources]

    @property
    def batch_rows(self) -> dict[str, int]:
        return {f"{name}.rows": task.rows for name, task in self.tasks.items()}

    def with_more_rows(self, factor: int) -> Self:
        asr = self.asr and replace(self.asr, rows=factor * self.asr.rows)
        tts = self.tts and replace(self.tts, rows=factor * self.tts.rows)
        return replace(self, asr=asr, tts=tts)

    def check(self, run: Run) -> None:
        for name, default in {"diffusion": DiffusionTraining(), "sampling": Sampling()}.items():
            if not self.tts and getattr(self, name) != default:
                raise UserError(f"{self.name}.{name} has no effect without a tts task")
        if not self.lora.rank and self.lora != Lora():
            raise UserError(f"{self.name}.lora.scale has no effect without lora.rank")
        super().check(run)

    def data_requirements(self, run: Run) -> list[DataRequirement]:
        start = self.starting_point(run)
        assert start.config.unistream is not None
        vocab = Vocabulary(start.config.unistream.special_tokens, start.text)
        return [
            row_demand(self.name, f"{name}.", task, vocab, run.sample(source.latents))
            for name, task in self.tasks.items()
            for source in task.sources
        ]

    def starting_point(self, run: Run) -> ModelFolder:
        start, origin = run.model(self.start), f"{self.name}: starting from '{self.start}'"
        start = start.without("mean_flow_head")  # It would no longer fit the model that it copied.
        if start.config.speech_tokenizer is None:
            raise UserError(f"{origin} gives no speech tokenizer; name a text model as `backbone`")
        if start.config.unistream and (self.model or self.backbone):
            raise UserError(f"{origin} gives the architecture; drop `model` and `backbone`")
        if self.model:
            network = self.model.for_text_tokens(start.text.size)
            start = initialization.with_network(start, network, {})
        elif self.backbone:
            if (text := run.model(self.backbone)).config.language_model is None:
                raise UserError(f"{self.name}: the backbone '{self.backbone}' is no text model")
            start = initialization.on_text_model(start, text, self.head)
        if start.config.unistream is None:
            raise UserError(f"{origin} needs `model` or `backbone` as well")
        decodes = getattr(start.config.speech_tokenizer, "decoder", True)
        if self.tts and not (decodes and start.config.unistream.head):
            raise UserError(f"{origin} gives an ASR model, which has no parts to speak with")
        start = initialization.with_rows_for_special_tokens(start)
        if not isinstance(run, DryRun):
            start = self._with_latent_scale(run, start)
            hosts.on_leader(lambda: self._check_weights(run, start))
        asr, tts = self.asr.layout if self.asr else None, self.tts.layout if self.tts else None
        return replace(
            start, config=replace(start.config, asr=asr, tts=tts, sampling=self.sampling)
        )

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        assert start.config.unistream and start.config.speech_tokenizer
        dtype, execution = compute_dtype(self.training.precision), self.training.execution
        student = UniStream(start.config.unistream, dtype, execution)
        teachers, teacher_params = {}, {}
        for task, stage in self.teachers.items():
            teacher = run.model(stage)
            teachers[task] = UniStream(
                self._teacher_network(task, teacher, start), dtype, execution
            )
            teacher_params[task] = cast_for_inference(teacher.params["unistream"], dtype)
        objective = UniStreamObjective(
            student,
            windows={name: task.layout.window for name, task in self.tasks.items()},
            latent_noise=start.config.speech_tokenizer.latent_noise,
            diffusion=self.diffusion,
            teachers=teachers,
        )
        unused = () if self.tts else ("diffusion_head/",)
        return Learner(
            student.init_params,
            objective,
            {"asr_token_errors": 0.0} if self.asr else {},
            warm_start=start.params["unistream"],
            constants=teacher_params,
            frozen=lambda name: name.startswith(LATENT_STATISTICS + unused),
            work=functools.partial(batch_work, objective, lora=self.lora.rank > 0),
        )

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        feeder = UniStreamFeeder(run, self.name, self.tasks, start)
        return feeder.feed(share, self.validation_batches, previews=not self.lora.rank)

    def input_seconds(self, run: Run) -> float:
        return input_seconds(self.tasks)

    def blank_batch(self, start: ModelFolder) -> PyTree:
        assert start.config.unistream is not None
        vocab = Vocabulary(start.config.unistream.special_tokens, start.text)
        return {name: typical_batch(task, vocab) for name, task in self.tasks.items()}

    def adapted(self, learner: Learner, start: ModelFolder) -> tuple[Learner, Finish]:
        assert start.config.unistream is not None
        if not self.lora.rank:
            return learner, lambda params: {"unistream": params}
        tables = dict.fromkeys(TABLES, astuple(start.config.unistream.special_tokens))
        dtype = compute_dtype(self.training.precision)
        adaptation = Adaptation(learner, self.lora, "backbone/", tables, dtype)
        return adaptation.learner(), lambda params: {
            "unistream": adaptation.merged(params, LazyTensor.computed)
        }

    def _teacher_network(
        self, task: str, teacher: ModelFolder, student: ModelFolder
    ) -> UniStreamConfig:
        theirs, ours = teacher.config.unistream, student.config.unistream
        origin = f"{self.name}: the {task} teacher '{self.teachers[task]}'"
        if not (theirs and ours) or getattr(teacher.config, task) != self.tasks[task].layout:
            raise UserError(f"{origin} was not trained on this stage's {task} layout")
        if (theirs.vocabulary, theirs.special_tokens) != (ours.vocabulary, ours.special_tokens):
            raise UserError(f"{origin} has another vocabulary")
        if (
            task == "tts"
            and theirs.head
            and ours.head
            and theirs.head.prediction != ours.head.prediction
        ):
            raise UserError(f"{origin} has another prediction type")
        return theirs

    def _with_latent_scale(self, run: Run, start: ModelFolder) -> ModelFolder:
        if "latent_scale" in (weights := start.params["unistream"]):
            return start
        scale = initialization.latent_statistics(DataSet(run.output(self._latents[0]))["train"])
        return replace(start, params=start.params | {"unistream": weights | scale})

    def _check_weights(self, run: Run, start: ModelFolder) -> None:
        """An ASR teacher keeps its own latent scale. A TTS teacher's head sees the student's."""
        encoders = {
            getattr(run.experiment[name], "tokenizer", self.start) for name in self._latents
        }
        for other in sorted({*encoders, *self.teachers.values()} - {self.start}):
            pair = (self.start, start), (other, run.model(other))
            initialization.require_same_encoders(self.name, *pair)
        if self.tts_teacher:
            theirs = run.model(self.tts_teacher).params["unistream"]
            ours = start.params["unistream"]
            if not all(np.array_equal(theirs[name], ours[name]) for name in LATENT_STATISTICS):
                raise UserError(f"{self.name}: '{self.tts_teacher}' has another latent scale")


@dataclass(frozen=True, kw_only=True)
class StudentStage(ModelStage):
    """The rest of the model stays as it is. The guidance that `start` samples with is built in."""

    name: str = "student"
    start: str = "unified"
    sources: tuple[Source, ...]
    row_length: int
    draws: int = 4  # Of noise and times, per frame.
    times: FlowTimes = FlowTimes(mean=0.4, end_share=0.3)
    steps: int = 2  # The evaluations per frame that the model then takes by default.

    has_transformer = True

    def __post_init__(self) -> None:
        require_positive(self, "rows", "row_length", "draws")
        require_range(self, 1, MAX_STEPS, "steps")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.start, *(source.latents for source in self.sources))

    def data_requirements(self, run: Run) -> list[DataRequirement]:
        start = self.starting_point(run)
        task, vocab = self._task(start), self._lexicon(start)
        return [row_demand(self.name, "", task, vocab, run.sample(x.latents)) for x in self.sources]

    def starting_point(self, run: Run) -> ModelFolder:
        start = run.model(self.start)
        network, sampling = start.config.unistream, replace(start.config.sampling, steps=self.steps)
        if not (network and network.head and start.config.tts):
            raise UserError(f"{self.name}: '{self.start}' is no Uni-Stream that speaks")
        student = MeanFlowHeadConfig(network.head, network.backbone.width)
        return replace(
            start, config=replace(start.config, mean_flow_head=student, sampling=sampling)
        )

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        config, dtype = start.config, compute_dtype(self.training.precision)
        student = config.mean_flow_head
        assert config.unistream and config.tts and student
        objective = HeadDistillation(
            UniStream(config.unistream, dtype, self.training.execution),
            MeanFlowHead(student.head),
            config.tts.window,
            config.sampling.branch_weights,
            self.times,
            self.draws,
        )
        return Learner(
            lambda key: {"mean_flow_head": student.init_params(key)},
            objective,
            warm_start={"mean_flow_head": start.params["unistream"]["diffusion_head"]},
            constants=cast_for_inference(start.params["unistream"], dtype),
        )

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        task, vocab, seed = self._task(start), self._lexicon(start), run.seed(self.name)
        found: dict[str, dict[BranchSource, float]] = defaultdict(dict)
        for source in self.sources:
            for name, split in DataSet(run.output(source.latents)).splits.items():
                rows = BranchSource(
                    split, task, start.text, vocab.special_tokens, seed, 0, source.hours
                )
                if len(rows):
                    found[name][rows] = source.repeats
        if "train" not in found:
            raise UserError(f"{self.name}: no utterance with word times fits a row")
        streams = {
            name: training_stream([*repeats], [*repeats.values()], self.rows, seed, share)
            for name, repeats in found.items()
        }
        feed = self.drawn(run, streams, lambda stream, key: stream[key[-1]])
        return feed_of_rows(feed, [*found["train"]])

    def input_seconds(self, run: Run) -> float:
        return self.rows * self.row_length * costs.BRANCHED_POSITION

    def blank_batch(self, start: ModelFolder) -> Rows:
        rows = typical_batch(self._task(start), self._lexicon(start))
        return jax.tree.map(lambda x: np.stack([x] * 3, axis=1), rows)

    def _task(self, start: ModelFolder) -> TtsTask:
        assert start.config.tts is not None
        return TtsTask(
            sources=self.sources,
            rows=self.rows,
            row_length=self.row_length,
            layout=start.config.tts,
            without_voice_and_text=0,
        )

    def _lexicon(self, start: ModelFolder) -> Vocabulary:
        assert start.config.unistream is not None
        return Vocabulary(start.config.unistream.special_tokens, start.text)
