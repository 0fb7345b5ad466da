"""The Uni-Stream paper's runs: VibeVoice 1.5B, adapted to each task and then unified.

The paper gives the data, the learning rate, and 300,000 steps for about one pass over stage 2's
40,000 hours a task. That is 480 s of speech a task and step, from which the batches follow.
Stage 1 makes one pass too.
"""

from dataclasses import replace

from unistream_jax.data.augment import Augmentation
from unistream_jax.recipes.experiment import Experiment, Stage
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.recipes.import_stage import ImportStage
from unistream_jax.speech.vibevoice import VibeVoiceConfig
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.unistream.batches import AsrTask, Source, TtsTask
from unistream_jax.unistream.layouts import AsrLayout, FixedRatioLayout, TimeAlignedLayout
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.recipes import Variant, teachers
from unistream_jax.unistream.stages import StudentStage, UniStreamStage
from unistream_jax.unistream.tokenizer_stages import LatentsStage
from unistream_jax.weights.model_folder import ModelConfig

_STAGE_1 = Training(75_000, 1e-5, remat="matmuls", validate_every=2000, checkpoint_every=1000)
_STAGE_2 = replace(_STAGE_1, steps=300_000)
_STAGE_1_HOURS = 10_000
# About 20 s of speech with its text. Emilia's utterances last up to 30 s, so training fills this
# window and slides it, and an endless stream meets no distance that training did not.
_WINDOW = 256
_ASR = AsrTask(
    sources=(Source("asr_emilia", hours=_STAGE_1_HOURS),),
    rows=8,
    row_length=1024,
    layout=AsrLayout(window=_WINDOW),
)
_TTS = TtsTask(
    sources=(Source("tts_emilia", hours=_STAGE_1_HOURS),),
    rows=8,
    row_length=1152,
    layout=TimeAlignedLayout(window=_WINDOW),
)
_STAGE_2_ASR = (
    Source("asr_emilia", hours=28_000),
    Source("asr_gigaspeech"),
    Source("asr_librispeech", repeats=2),
)


def _stages() -> list[Stage]:
    """Every stage before stage 2."""
    network = PRESETS["1.5b"]
    asr_latents = [
        LatentsStage(
            name=f"asr_{corpus}",
            corpus=corpus,
            tokenizer="vibevoice",
            normalize_loudness=False,
            augmentation=Augmentation(gain_db=10),
        )
        for corpus in ("emilia", "gigaspeech", "librispeech")
    ]
    # Its text runs ahead of its speech and must stay in view, so its window is a whole row.
    fixed_ratio = replace(_TTS, layout=FixedRatioLayout(window=1024), row_length=1024)
    return [
        ImportStage(
            name="vibevoice",
            source="microsoft/VibeVoice-1.5B",
            assume=ModelConfig(VibeVoiceConfig(), network),
        ),
        ImportStage(
            name="vibevoice_asr",
            source="microsoft/VibeVoice-ASR-Streaming-1.5B",
            assume=ModelConfig(VibeVoiceConfig(decoder=False), replace(network, head=None)),
        ),
        LatentsStage(
            name="tts_emilia", corpus="emilia", tokenizer="vibevoice", normalize_loudness=True
        ),
        *asr_latents,
        UniStreamStage(name="asr", start="vibevoice_asr", asr=_ASR, training=_STAGE_1),
        UniStreamStage(name="tts", start="vibevoice", tts=_TTS, training=_STAGE_1),
        UniStreamStage(name="fixed_ratio", start="vibevoice", tts=fixed_ratio, training=_STAGE_1),
    ]


def stage_one(name: str) -> Experiment:
    """The specialist `asr`, `tts` or `fixed_ratio`, with the stages that it needs."""
    return _leading_to(_stages(), ExportStage(name=f"export_{name}", model=name))


def stage_two(variant: Variant) -> Experiment:
    """Stage names differ by variant, so that all runs can share one work folder and its latents."""
    suffix = "" if variant == "tts_teacher" else f"_{variant}"
    unified = UniStreamStage(
        name=f"unified{suffix}",
        start="tts",
        asr=replace(_ASR, sources=_STAGE_2_ASR),
        tts=replace(_TTS, sources=(Source("tts_emilia"),)),
        training=_STAGE_2,
    )
    export = ExportStage(name=f"export{suffix}", model=unified.name)
    return _leading_to([*_stages(), teachers(unified, variant)], export)


def stage_three() -> Experiment:
    *earlier, _ = stage_two("tts_teacher").stages
    student = StudentStage(
        sources=(Source("tts_emilia"),),
        rows=_TTS.rows,
        row_length=_TTS.row_length,
        training=replace(_STAGE_1, steps=50_000, learning_rate=5e-5),
    )
    return _leading_to([*earlier, student], ExportStage(name="export_student", model="student"))


def _leading_to(stages: list[Stage], last: Stage) -> Experiment:
    kept = [last]
    for stage in reversed(stages):
        if any(stage.name in later.needs for later in kept):
            kept.insert(0, stage)
    return Experiment(tuple(kept), parallelism=Parallelism(fsdp="auto"))
