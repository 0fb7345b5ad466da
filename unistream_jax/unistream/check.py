"""Uni-Stream's part of `unistream check`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.cluster.plan_memory import estimate_memory
from unistream_jax.recipes.experiment import DryRun, Experiment, Run, Stage
from unistream_jax.speech.vibevoice import VibeVoiceConfig
from unistream_jax.train.chips import peak_flops
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.lora import Lora
from unistream_jax.train.trainer import Trainer
from unistream_jax.unistream.layouts import TimeAlignedLayout
from unistream_jax.unistream.model import Sampling
from unistream_jax.unistream.paper import stage_two
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.unistream.stages import UniStreamStage
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder, random_model

NOISE = np.random.default_rng(0).normal(0, 0.05, 3 * SAMPLE_RATE).astype(np.float32)
BLOCK_FRAMES = 6  # For two words, at a usual speaking rate.
_TIMED_BLOCKS = 4


def streaming_model(config: ModelConfig) -> StreamingModel:
    """Random weights decide nothing sensibly, so each block of speech has a fixed length."""
    assert isinstance(config.tts, TimeAlignedLayout)
    tts = replace(config.tts, max_block_frames=BLOCK_FRAMES)
    return StreamingModel(random_model(replace(config, tts=tts)))


def time_frame(config: ModelConfig) -> float:
    """The milliseconds of a TTS frame in one warm stream, with three guidance branches."""
    model = streaming_model(config)
    time_speech(model, 1, 1, model.sampling)
    return time_speech(model, 1, _TIMED_BLOCKS, model.sampling)["ms"]


def time_speech(
    model: StreamingModel, slots: int, blocks: int, sampling: Sampling
) -> dict[str, float]:
    """The first packet includes encoding a voice prompt of three seconds."""
    model.forget_voices()
    started, pool = time.perf_counter(), model.speakers(slots, sampling)
    sessions = [pool.speak((NOISE, SAMPLE_RATE)) for _ in range(slots)]
    for session in sessions:
        session.put("one two " * (blocks + 1))
    pool.step()
    first = time.perf_counter()
    while pool.step():
        pass
    each = (time.perf_counter() - first) / (sessions[0].frames_spoken - 1)
    return {"ms": 1000 * each, "first_ms": 1000 * (first - started)}


_TIMED_STEPS, _LORA_RANK = 5, 16


@dataclass(frozen=True, kw_only=True)
class _Given(Stage):
    model: ModelFolder
    output = "model"

    def run(self, run: Run) -> None:
        self.model.save(run.output(self.name))

    def abstract_model(self, run: Run) -> ModelFolder:
        return self.model


def unified_stage() -> UniStreamStage:
    stage = stage_two("tts_teacher")["unified"]
    assert isinstance(stage, UniStreamStage)
    return stage


def stage_two_trainer(
    config: ModelConfig,
    training: Training,
    devices: Sequence[jax.Device],
    rows: int,
    row_length: int | None = None,
    lora_rank: int = 0,
) -> tuple[Trainer, PyTree]:
    """With a random TTS teacher, and a batch of `rows` for each task, in `config`'s layouts."""
    stage = unified_stage()
    tasks = {
        name: replace(
            task,
            rows=rows,
            row_length=row_length or task.row_length,
            layout=getattr(config, name),
            sources=(replace(task.sources[0], latents="tts"),),
        )
        for name, task in stage.tasks.items()
    }
    stage = replace(stage, training=training, lora=Lora(lora_rank), **tasks)  # type: ignore[arg-type]
    stages = _Given(name="tts", model=random_model(config)), stage
    run = DryRun(Experiment(stages, parallelism=Parallelism(fsdp="auto")))
    return stage.dry_run(run, devices)


class StepSpeed(NamedTuple):
    seconds: float
    first_seconds: float  # With compiling, and loading the teacher.
    mfu: float
    lora: bool


def paper_model() -> ModelConfig:
    asr, tts = (task.layout for task in unified_stage().tasks.values())
    return ModelConfig(VibeVoiceConfig(), PRESETS["1.5b"], asr, tts)  # type: ignore[arg-type]


def time_step(config: ModelConfig, row_length: int | None = None) -> StepSpeed:
    """Stage 2 with a row of each task on each device. Where it does not fit, it takes LoRA."""
    devices, training = jax.local_devices(), unified_stage().training
    trainer, batch = stage_two_trainer(config, training, devices, len(devices), row_length)
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", np.inf)
    if lora := sum(estimate_memory(trainer, batch).values()) > memory:
        small = replace(training, remat="full")
        trainer, _ = stage_two_trainer(config, small, devices, len(devices), row_length, _LORA_RANK)
    state, batch, durations = trainer.init_state(), trainer.place(batch), []
    for _ in range(1 + _TIMED_STEPS):
        started = time.perf_counter()
        state, metrics = jax.block_until_ready(trainer.step(state, batch))
        durations.append(time.perf_counter() - started)
    if not np.isfinite(metrics["loss"]):
        raise FloatingPointError("the loss is not finite")
    seconds = float(np.median(durations[1:]))
    peak = peak_flops(devices[0]) * (1 if devices[0].platform == "cpu" else len(devices))
    return StepSpeed(seconds, durations[0], float(metrics["work"].flops) / seconds / peak, lora)
