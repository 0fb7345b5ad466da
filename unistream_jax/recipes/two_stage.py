"""The paper's recipe: two specialists, then one model for both tasks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from unistream_jax.data.tasks import AsrTask, TtsTask
from unistream_jax.models.unistream.config import Sampling, UniStreamConfig
from unistream_jax.models.unistream.objective import DiffusionTraining
from unistream_jax.recipes.experiment import Stage
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.recipes.unistream_stage import UniStreamStage
from unistream_jax.train.config import Training

Variant = Literal["supervised", "tts_teacher", "both_teachers"]


def two_stages(
    model: UniStreamConfig,
    asr: AsrTask,
    tts: TtsTask,
    *,
    asr_training: Training,
    tts_training: Training,
    unified_training: Training,
    variant: Variant = "tts_teacher",
    diffusion: DiffusionTraining = DiffusionTraining(),
    sampling: Sampling = Sampling(),
    tts_loss_weights: Mapping[str, float] | None = None,
) -> tuple[Stage, ...]:
    """The stages `tts`, `asr`, `unified` and `export`, to follow the tokenizer and its latents."""
    speaker = UniStreamStage(
        name="tts",
        start="tokenizer",
        model=model,
        tts=tts,
        training=tts_training,
        diffusion=diffusion,
        sampling=sampling,
        loss_weights=dict(tts_loss_weights or {}),
    )
    listener = UniStreamStage(
        name="asr", start="tokenizer", model=model, asr=asr, training=asr_training
    )
    unified = replace(
        speaker,
        name="unified",
        start="tts",
        model=None,
        asr=asr,
        training=unified_training,
    )
    return speaker, listener, teachers(unified, variant), ExportStage()


def teachers(
    unified: UniStreamStage, variant: Variant, tts: str = "tts", asr: str = "asr"
) -> UniStreamStage:
    """`unified` with that variant's teachers, which are the stages `tts` and `asr`."""
    return replace(
        unified,
        tts_teacher=None if variant == "supervised" else tts,
        asr_teacher=asr if variant == "both_teachers" else None,
    )
