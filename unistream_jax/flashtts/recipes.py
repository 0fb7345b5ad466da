"""The two FlashTTS experiments that train on a laptop."""

from dataclasses import replace

from unistream_jax.data.augment import Augmentation
from unistream_jax.flashtts.model import TokenSampling
from unistream_jax.flashtts.presets import PRESETS
from unistream_jax.flashtts.stages import ExportStage, FlowStage, LanguageStage, MtpStage
from unistream_jax.flashtts.tokenizer_stages import SemanticTokenizerStage, TokensStage
from unistream_jax.losses.mean_flow import FlowTimes
from unistream_jax.recipes.corpus_stages import HumCorpusStage, PiperCorpusStage
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.train.config import Training, muon


def small_flashtts() -> Experiment:
    """Returns the experiment that trains the `small` preset on the quickstart's corpus.

    The language model gets each utterance in many word orders, or it would memorize them.
    """
    preset, times = PRESETS["small"], FlowTimes(mean=1.2, end_share=0.4)
    # Piper's timestamps are about 50 ms late, and a cut there would leave a word's onset behind.
    shuffled = Augmentation(delay=True, reorder=0.7, early_cut_seconds=0.06)
    teacher = FlowStage(
        name="teacher",
        model=replace(preset.token_to_mel, guidance=1.3),
        rows=32,
        row_blocks=5,
        times=times,
        training=muon(2200),
    )
    student = replace(teacher, name="student", model=None, teacher="teacher")
    stages = (
        PiperCorpusStage(),
        SemanticTokenizerStage(
            model=preset.tokenizer,
            rows=8,
            row_tokens=150,
            loss_weights={"ctc": 1.5},
            training=muon(1200),
        ),
        TokensStage(views=4, augmentation=Augmentation(delay=True)),
        teacher,
        replace(student, rows=16, training=muon(500, 1e-3)),
        TokensStage(name="shuffled", views=24, augmentation=shuffled, keep_mel=False),
        LanguageStage(
            tokens="shuffled",
            model=preset.backbone,
            max_text_tokens=12,
            name_words=True,
            rows=8,
            row_length=256,
            training=muon(2000, 1e-2),
        ),
        MtpStage(tokens="shuffled", rows=4, row_length=256, kl_share=1.0, training=muon(500)),
        ExportStage(sampling=TokenSampling(temperature=0.45, repeat_window=3, noise=0.0)),
    )
    return Experiment(stages)


def toy_flashtts() -> Experiment:
    """Returns the experiment that trains the `toy` preset on two hummed languages."""
    preset, times = PRESETS["toy"], FlowTimes(mean=0.4, end_share=0.25)

    def training(steps: int, learning_rate: float = 8e-3) -> Training:
        return Training(steps, learning_rate, warmup_share=0.05)

    teacher = FlowStage(
        name="teacher",
        model=replace(preset.token_to_mel, guidance=1.0),
        rows=8,
        row_blocks=3,
        times=times,
        training=training(300),
    )
    student = replace(teacher, name="student", model=None, teacher="teacher")
    stages = (
        HumCorpusStage(utterances=400, languages=("up", "down")),
        SemanticTokenizerStage(
            model=preset.tokenizer,
            rows=8,
            row_tokens=80,
            training=training(200, 3e-3),
            loss_weights={"ctc": 0.2},
        ),
        TokensStage(),
        LanguageStage(
            model=preset.backbone,
            languages=("up", "down"),
            max_text_tokens=6,
            name_words=True,
            rows=8,
            row_length=96,
            training=training(600),
        ),
        MtpStage(rows=8, row_length=96, kl_share=1.0, training=training(60)),
        teacher,
        replace(student, training=training(60, 1e-3)),
        ExportStage(sampling=TokenSampling(repeat_window=0)),
    )
    return Experiment(stages)
