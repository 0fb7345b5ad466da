"""The FlashTTS paper's runs.

It gives no recipe for its tokenizer and vocoder, which were pretrained, nor any step count but
stage 1's. Those here are this project's choices.
"""

from dataclasses import replace

from unistream_jax.flashtts.presets import PRESETS
from unistream_jax.flashtts.stages import FlashExportStage, FlowStage, LanguageStage, MtpStage
from unistream_jax.flashtts.tokenizer_stages import SemanticTokenizerStage, TokensStage
from unistream_jax.layers.language_model import LanguageModelConfig
from unistream_jax.recipes.experiment import Experiment, Stage
from unistream_jax.recipes.import_stage import ImportStage
from unistream_jax.recipes.vocoder_stage import VocoderStage
from unistream_jax.train.config import Parallelism, Training, gan_training
from unistream_jax.weights.model_folder import ModelConfig

LANGUAGES = ("zh", "en", "ja", "ko", "fr", "de")


def _training(steps: int, learning_rate: float) -> Training:
    warmup = 20_000 / steps
    return Training(
        steps, learning_rate, warmup_share=warmup, validate_every=5000, checkpoint_every=2000
    )


def paper_flashtts(outside_tokens: str = "") -> Experiment:
    """`outside_tokens` is a folder of tokens and speaker vectors made elsewhere."""
    preset = PRESETS["0.5b"]
    tokens: list[Stage] = (
        [TokensStage(tokenizer=None, outside=outside_tokens)]
        if outside_tokens
        else [
            SemanticTokenizerStage(
                model=preset.tokenizer, rows=64, training=_training(200_000, 5e-4)
            ),
            TokensStage(),
        ]
    )
    # 2,000 frames on each of 8 GPUs, twice: 320 s of speech a step.
    teacher = FlowStage(
        name="teacher",
        model=preset.token_to_mel,
        rows=80,
        row_blocks=17,
        training=replace(_training(1_000_000, 7.5e-5), decay="linear", accumulation=2),
    )
    distillation = replace(teacher.training, steps=200_000, learning_rate=7e-5, warmup_share=0.1)
    stages = (
        ImportStage(
            name="qwen",
            source="Qwen/Qwen2.5-0.5B",
            assume=ModelConfig(language_model=LanguageModelConfig(preset.backbone)),
        ),
        *tokens,
        LanguageStage(
            backbone="qwen",
            languages=LANGUAGES,
            rows=40,
            row_length=1024,
            training=replace(_training(1_000_000, 1e-4), remat="matmuls"),
        ),
        MtpStage(rows=24, row_length=1024, training=_training(200_000, 5e-5)),
        teacher,
        replace(teacher, name="student", model=None, teacher="teacher", training=distillation),
        VocoderStage(training=gan_training(1_000_000, epoch_steps=10_000)),
        FlashExportStage(parts=("student", "vocoder")),
    )
    return Experiment(stages, parallelism=Parallelism(fsdp="auto"))
