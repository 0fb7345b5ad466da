"""Uni-Stream's part of `unistream check`: a toy model's results, and a full-size model's speed.

The stages are imported late, so that the benchmarks can time TTS without the data libraries.
"""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import FRAME_RATE, SAMPLE_RATE
from unistream_jax.check import (
    BF16_ERROR,
    FP32_ERROR,
    NOISE,
    Check,
    Size,
    random_model,
    relative_error,
    streaming_tts_error,
)
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.speech.vibevoice import VibeVoiceConfig
from unistream_jax.train.chips import peak_flops
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.costs import estimate_memory
from unistream_jax.train.lora import Lora
from unistream_jax.train.trainer import Trainer
from unistream_jax.unistream.config import ModelConfig
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout
from unistream_jax.unistream.model import HeadConfig, Sampling, UniStreamConfig
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.weights.model_folder import ModelFolder

BLOCK_FRAMES = 6  # For two words, at a usual speaking rate.
_TIMED_BLOCKS, _TIMED_STEPS, _LORA_RANK = 4, 5, 16
_TOY_ROW_LENGTH, _TOY_STEPS = 128, 30
# Its heads and rows suit the fused kernels, and its sequences are longer than its window.
_TOY = ModelConfig(
    SpectralConfig(vae_width=16, fine_width=8, coarse_width=16, phase_rounds=2),
    UniStreamConfig(
        TransformerConfig(2, 128, heads=2, kv_heads=1, hidden=256), HeadConfig(64, 128, layers=1)
    ).for_text_tokens(293),
    AsrLayout(window=16),
    TimeAlignedLayout(voice_frames=4, window=16),
    Sampling(steps=2),
)


def checks(size: Size) -> Iterator[Check]:
    """Yields checks of the toy model's training steps and sessions."""
    devices = tuple(jax.local_devices())

    def step_error(precision: str) -> float:
        first = _toy_training(precision, devices, _TOY_STEPS)[0]
        return relative_error(first, _toy_training("float32", devices[:1], 1)[0])

    def loss_ratio() -> float:
        history = _toy_training("bfloat16", devices, _TOY_STEPS)
        return history[-1][0] / history[0][0]

    if (count := len(devices)) > 1:
        yield Check(f"step on {count} devices against one", lambda: step_error("float32"), 1e-4)
    yield Check("bf16 step against fp32", lambda: step_error("bfloat16"), BF16_ERROR)
    yield Check(f"toy model's loss after {_TOY_STEPS} steps", loss_ratio, 0.6, "x the first loss")
    model, name = functools.cache(_streaming_model), "Uni-Stream {}, streaming against offline"
    yield Check(name.format("ASR"), lambda: _asr_mismatch(model(_TOY)), 0, "mismatches")
    voice = NOISE, SAMPLE_RATE
    yield Check(name.format("TTS"), lambda: streaming_tts_error(model(_TOY), voice), FP32_ERROR)


def timings(size: Size) -> Iterator[Check]:
    """Each is measured before the next is asked for, so a failure drops the related figures."""
    asr, tts = (task.layout for task in _unified_stage().tasks.values())
    config = _TOY if size == "toy" else ModelConfig(VibeVoiceConfig(), PRESETS["1.5b"], asr, tts)
    step = functools.cache(lambda: _time_step(config, _TOY_ROW_LENGTH if size == "toy" else None))
    frame = functools.cache(lambda: _time_frame(config))
    yield Check(f"{size} train step", lambda: 1000 * step().seconds, unit="ms")
    if step.cache_info().currsize:
        lora = " with LoRA, to fit" * step().lora
        yield Check(f"{size} train step{lora}", lambda: 100 * step().mfu, unit="% MFU")
        yield Check(f"{size} first train step", lambda: step().first_seconds, unit="s")
    yield Check(f"{size} TTS frame", frame, unit="ms")
    if frame.cache_info().currsize:
        yield Check(f"{size} TTS", lambda: frame() * FRAME_RATE / 1000, unit="real-time factor")


def _random_model(config: ModelConfig) -> ModelFolder:
    """The model never ends a block by itself, since its special tokens' weights are zero."""
    return random_model(config, config.unistream.special_tokens.eos)


def _streaming_model(config: ModelConfig) -> StreamingModel:
    tts = replace(config.tts, max_block_frames=BLOCK_FRAMES)  # type: ignore[type-var]
    return StreamingModel(_random_model(replace(config, tts=tts)))


def _asr_mismatch(model: StreamingModel) -> float:
    """Returns 0 if audio in chunks gives the words of the whole clip, and there are some."""
    session, whole = model.listen(), model.transcribe(NOISE, SAMPLE_RATE)
    words = [word for x in np.array_split(NOISE, 7) for word in session.feed(x, SAMPLE_RATE)]
    return float(not whole or words + session.close() != whole)


def _time_frame(config: ModelConfig) -> float:
    """Returns the milliseconds of a TTS frame in one warm stream, with three guidance branches."""
    model = _streaming_model(config)
    time_speech(model, 1, 1, model.sampling)
    return time_speech(model, 1, _TIMED_BLOCKS, model.sampling)["ms"]


def time_speech(
    model: StreamingModel, slots: int, blocks: int, sampling: Sampling
) -> dict[str, float]:
    """Times a frame and the first packet, which includes encoding a voice prompt of 3 s."""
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


def _unified_stage() -> Any:
    from unistream_jax.unistream.paper import stage_two

    return stage_two("tts_teacher")["unified"]


def _stage_two_trainer(
    config: ModelConfig,
    training: Training,
    devices: Sequence[jax.Device],
    rows: int,
    row_length: int | None = None,
    lora_rank: int = 0,
) -> tuple[Trainer, PyTree]:
    """Returns a trainer with a random TTS teacher, and a batch of `rows` rows for each task."""
    from unistream_jax.recipes.experiment import DryRun, Experiment, Run, Stage

    @dataclass(frozen=True, kw_only=True)
    class Teacher(Stage):
        output = "model"

        def run(self, run: Run) -> None:
            self.abstract_model(run).save(run.output(self.name))

        def abstract_model(self, run: Run) -> ModelFolder:
            return model

    stage, model = _unified_stage(), _random_model(config)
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
    stage = replace(stage, training=training, lora=Lora(lora_rank), **tasks)
    experiment = Experiment((Teacher(name="tts"), stage), parallelism=Parallelism(fsdp="auto"))
    return stage.dry_run(DryRun(experiment), devices)


@functools.cache
def _toy_training(precision: str, devices: Sequence[jax.Device], steps: int) -> list[PyTree]:
    """Returns each step's loss and gradient norm, on one batch that all local devices divide."""
    attention = "xla" if precision == "float32" else "auto"
    training = Training(_TOY_STEPS, 1e-2, precision=precision, attention=attention)  # type: ignore[arg-type]
    rows = max(2, jax.local_device_count())
    trainer, batch = _stage_two_trainer(_TOY, training, devices, rows, _TOY_ROW_LENGTH)
    state, history = trainer.init_state(), []
    for _ in range(steps):
        state, metrics = trainer.step(state, batch)
        history.append([float(metrics[name]) for name in ("loss", "gradient_norm")])
    return history


class _StepSpeed(NamedTuple):
    seconds: float
    first_seconds: float  # With compiling, and loading the teacher.
    mfu: float
    lora: bool


def _time_step(config: ModelConfig, row_length: int | None = None) -> _StepSpeed:
    """Times stage 2 with a row of each task on each device, and with LoRA if it would not fit."""
    devices, training = jax.local_devices(), _unified_stage().training
    trainer, batch = _stage_two_trainer(config, training, devices, rows := len(devices), row_length)
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", np.inf)
    if lora := sum(estimate_memory(trainer, batch).values()) > memory:
        remat = replace(training, remat="full")
        trainer, _ = _stage_two_trainer(config, remat, devices, rows, row_length, _LORA_RANK)
    state, batch, durations = trainer.init_state(), trainer.place(batch), []
    for _ in range(1 + _TIMED_STEPS):
        started = time.perf_counter()
        state, metrics = jax.block_until_ready(trainer.step(state, batch))
        durations.append(time.perf_counter() - started)
    if not np.isfinite(metrics["loss"]):
        raise FloatingPointError("the loss is not finite")
    seconds = float(np.median(durations[1:]))
    peak = peak_flops(devices[0]) * (1 if devices[0].platform == "cpu" else len(devices))
    return _StepSpeed(seconds, durations[0], float(metrics["work"].flops) / seconds / peak, lora)
