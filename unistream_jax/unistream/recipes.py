"""The two-stage recipe, and its settings for small models that start from nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from unistream_jax.data.augment import RECORDING_CONDITIONS, Augmentation
from unistream_jax.recipes.corpus_stages import PiperCorpusStage
from unistream_jax.recipes.experiment import Experiment, Stage
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.train.config import Training, muon
from unistream_jax.unistream.batches import AsrTask, Source, TtsTask
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout
from unistream_jax.unistream.model import Sampling, UniStreamConfig
from unistream_jax.unistream.objective import DiffusionTraining
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.stages import UniStreamStage
from unistream_jax.unistream.tokenizer_stages import LatentsStage, TokenizerStage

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


def tiny_unistream(
    asr_augmentation: Augmentation,
    views: int,
    tts_steps: int,
    asr_steps: int,
    unified_steps: int,
    rows: int = 8,
    row_length: int = 128,
) -> tuple[Stage, ...]:
    """Every stage that follows the tokenizer's.

    Jitter in the word ends teaches ASR to neither repeat nor drop a word that ends at a block's
    edge. Short windows leave it no room to learn whole utterances by heart.
    """
    latents = (
        LatentsStage(
            name="tts_latents",
            normalize_loudness=True,
            views=views,
            augmentation=Augmentation(
                delay=True, reorder=0.65, move_last=0.25, drop_words=0.4, early_cut_seconds=0.06
            ),
        ),
        LatentsStage(
            name="asr_latents",
            normalize_loudness=False,
            views=views,
            augmentation=replace(asr_augmentation, jitter_seconds=0.1),
        ),
    )
    asr_layout = AsrLayout(window=24)
    tts_layout = TimeAlignedLayout(voice_frames=10, window=28, pad_blocks=True)
    return latents + two_stages(
        PRESETS["tiny"],
        AsrTask(
            sources=(Source("asr_latents"),), rows=rows, row_length=row_length, layout=asr_layout
        ),
        TtsTask(
            sources=(Source("tts_latents"),), rows=rows, row_length=row_length, layout=tts_layout
        ),
        tts_training=muon(tts_steps, 1.2e-2),
        asr_training=muon(asr_steps, 1.2e-2),
        unified_training=muon(unified_steps),
        diffusion=DiffusionTraining(draws=3, skew=1.5, feedback_noise=0.4, name_words=True),
        sampling=Sampling(steps=4, text_guidance=1.5, voice_guidance=1.5, temperature=0.0),
        tts_loss_weights={"word_ce": 0.3, "stop_ce": 0.5},
    )


def quickstart() -> Experiment:
    tokenizer = TokenizerStage(
        model=SpectralConfig(vae_width=128, decoder_blocks=2),
        training=muon(1500),
        semantic_augmentation=RECORDING_CONDITIONS,
    )
    stages = tiny_unistream(
        RECORDING_CONDITIONS, views=12, tts_steps=1100, asr_steps=400, unified_steps=1300
    )
    return Experiment((PiperCorpusStage(), tokenizer, *stages))
