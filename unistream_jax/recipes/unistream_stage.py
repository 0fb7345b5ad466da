"""Trains Uni-Stream: a specialist with one task, or the unified model with both."""

import json
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import Samples
from unistream_jax.data.row_source import RowSource, read_latents
from unistream_jax.data.rows import ACOUSTIC_DIM
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.data.streams import join_tasks, training_stream, validation_batches
from unistream_jax.data.tasks import AsrTask, TtsTask
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.models.unistream.config import Sampling, UniStreamConfig
from unistream_jax.models.unistream.model import LATENT_STATISTICS, UniStream, cast_for_inference
from unistream_jax.models.unistream.objective import DiffusionTraining, UniStreamObjective
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import Run, Stage
from unistream_jax.streaming.model import StreamingModel
from unistream_jax.text.words import MAX_WORD_CHARACTERS
from unistream_jax.train.config import Training
from unistream_jax.train.loop import Feed, train
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.model_folder import ModelFolder

_MIN_TTS_DRAWS = 4096
_UTTERANCES_FOR_STATISTICS = 256


@dataclass(frozen=True, kw_only=True)
class UniStreamStage(Stage):
    """Starts from the stage `start`, with a fresh optimiser.

    Where `start` holds a speech tokenizer alone, `model` gives the architecture to initialise.
    Each teacher is an earlier stage, and adds its task's distillation terms.
    """

    start: str
    model: UniStreamConfig | None = None
    asr: AsrTask | None = None
    tts: TtsTask | None = None
    asr_teacher: str | None = None
    tts_teacher: str | None = None
    training: Training
    diffusion: DiffusionTraining = DiffusionTraining()
    sampling: Sampling = Sampling()
    loss_weights: dict[str, float] = field(default_factory=dict)
    validation_batches: int = 4
    output = "model"

    def __post_init__(self) -> None:
        if not self.tasks:
            raise UserError("needs an asr or a tts task")
        if untrained := self.teachers.keys() - self.tasks.keys():
            raise UserError(f"has a teacher for {min(untrained)} but not the task")

    @property
    def tasks(self) -> dict[str, AsrTask | TtsTask]:
        return {name: task for name, task in (("asr", self.asr), ("tts", self.tts)) if task}

    @property
    def teachers(self) -> dict[str, str]:
        named = ("asr", self.asr_teacher), ("tts", self.tts_teacher)
        return {task: stage for task, stage in named if stage}

    @property
    def needs(self) -> tuple[str, ...]:
        latents = (source.latents for task in self.tasks.values() for source in task.sources)
        return (self.start, *latents, *self.teachers.values())

    def run(self, run: Run) -> None:
        start = self.starting_point(run)
        trainer = Trainer(
            self.learner(run, start), self.training, run.experiment.parallelism, run.experiment.seed
        )
        state = train(trainer, self.feed(run, start), run.folder(self.name))
        _with_weights(start, state.params).save(run.output(self.name))

    def starting_point(self, run: Run) -> ModelFolder:
        """This stage's config, with the weights that exist before it."""
        start = ModelFolder.open(run.output(self.start))
        network = start.config.unistream
        if (network is None) == (self.model is None):
            cause = "gives the architecture; drop `model`" if network else "needs `model` as well"
            raise UserError(f"{self.name}: starting from '{self.start}' {cause}")
        if self.model:
            network = self.model.for_text_tokens(start.text.size)
            latents = next(iter(self.tasks.values())).sources[0].latents
            start = _with_weights(start, _latent_statistics(DataSet(run.output(latents))["train"]))
        config = replace(
            start.config,
            unistream=network,
            asr=self.asr.layout if self.asr else None,
            tts=self.tts.layout if self.tts else None,
            sampling=self.sampling,
        )
        return replace(start, config=config)

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        assert start.config.unistream is not None
        dtype = compute_dtype(self.training.precision)
        student = UniStream(start.config.unistream, dtype)
        teachers, teacher_params = {}, {}
        for task, stage in self.teachers.items():
            teacher = ModelFolder.open(run.output(stage))
            self._check_teacher(task, teacher, start)
            assert teacher.config.unistream is not None
            teachers[task] = UniStream(teacher.config.unistream, dtype)
            teacher_params[task] = cast_for_inference(teacher.params["unistream"], dtype)
        objective = UniStreamObjective(
            student,
            windows={name: task.layout.window for name, task in self.tasks.items()},
            latent_noise=start.config.speech_tokenizer.module().latent_noise,
            diffusion=self.diffusion,
            teachers=teachers,
        )
        unused = () if self.tts else ("diffusion_head/",)
        return Learner(
            student.init_params,
            objective,
            self.loss_weights | {"asr_token_errors": 0.0},
            warm_start=start.params["unistream"],
            constants=teacher_params,
            frozen=lambda name: name.startswith(LATENT_STATISTICS + unused),
        )

    def _check_teacher(self, task: str, teacher: ModelFolder, student: ModelFolder) -> None:
        theirs, ours = teacher.config.unistream, student.config.unistream
        origin = f"{self.name}: the {task} teacher '{self.teachers[task]}'"
        if not (theirs and ours) or getattr(teacher.config, task) != self.tasks[task].layout:
            raise UserError(f"{origin} was not trained on this stage's {task} layout")
        if (theirs.vocabulary, theirs.markers) != (ours.vocabulary, ours.markers):
            raise UserError(f"{origin} has another vocabulary")
        weights = teacher.params["unistream"], student.params["unistream"]
        same_scale = all(weights[0][name] == weights[1][name] for name in LATENT_STATISTICS)
        if task == "tts" and not (same_scale and theirs.head.prediction == ours.head.prediction):
            raise UserError(f"{origin} has another latent scale or prediction type")

    def feed(self, run: Run, start: ModelFolder) -> Feed:
        streams, held_out, seconds, report = {}, {}, 0.0, {}
        for name, task in self.tasks.items():
            sources = self._sources(run, start, task, "train")
            for source, settings in zip(sources, task.sources, strict=True):
                report[f"{name} from {settings.latents}"] = self._report(name, source)
            repeats = [source.repeats for source in task.sources]
            streams[name] = training_stream(sources, repeats, task.rows, run.experiment.seed)
            seconds += task.rows * float(np.mean([source.seconds_per_row for source in sources]))
            if usable := [s for s in self._sources(run, start, task, "validation") if len(s)]:
                held_out[name] = validation_batches(usable, task.rows, self.validation_batches)
        (run.folder(self.name) / "rows.json").write_text(json.dumps(report, indent=2) + "\n")
        validation = [
            dict(zip(held_out, b, strict=True)) for b in zip(*held_out.values(), strict=True)
        ]

        def previews(params: PyTree) -> dict[str, Samples]:
            assert self.tts is not None
            labels = DataSet(run.output(self.tts.sources[0].latents))["train"].labels
            text = next(label.text for label in labels if label.words)
            words = [word for word in text.split()[:8] if len(word) <= MAX_WORD_CHARACTERS]
            with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
                model = StreamingModel(_with_weights(start, params))
                return {"speech": model.synthesize(" ".join(words))}

        return Feed(join_tasks(streams), seconds, validation, previews if self.tts else None)

    def _sources(
        self, run: Run, start: ModelFolder, task: AsrTask | TtsTask, split: str
    ) -> list[RowSource]:
        assert start.config.unistream is not None
        markers, seed = start.config.unistream.markers, run.experiment.seed
        min_draws = _MIN_TTS_DRAWS if isinstance(task, TtsTask) and split == "train" else 0
        data_sets = [DataSet(run.output(source.latents)) for source in task.sources]
        return [
            RowSource(data[split], task, start.text, markers, seed, min_draws)
            for data in data_sets
            if split in data.splits
        ]

    def _report(self, task: str, source: RowSource) -> dict[str, object]:
        rejected = ", ".join(f"{count} ({why})" for why, count in source.rejections.most_common())
        if not len(source):
            raise UserError(
                f"{source.split.folder}: no {task} example is left; rejected {rejected}"
            )
        say(
            f"{self.name}: {task} has {len(source.split)} examples, {source.seconds / 3600:.2f} h, "
            f"{source.padding:.1%} padding; rejected {rejected or 'none'}"
        )
        return {
            "examples": len(source.split),
            "rejected": source.rejections,
            "rows": len(source),
            "padding": source.padding,
        }


def _with_weights(folder: ModelFolder, weights: PyTree) -> ModelFolder:
    return replace(folder, params=folder.params | {"unistream": weights})


def _latent_statistics(split: Split) -> PyTree:
    """The two scalars that give the acoustic latents mean 0 and variance 1."""
    chosen = np.random.default_rng(0).permutation(len(split))[:_UTTERANCES_FOR_STATISTICS]
    frames = np.concatenate([read_latents(split, int(index)) for index in chosen])
    acoustic = frames[:, :ACOUSTIC_DIM].astype(np.float32)
    return {"latent_scale": 1 / acoustic.std(), "latent_bias": -acoustic.mean()}
