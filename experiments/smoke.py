"""Every Uni-Stream stage at toy size, on hummed words. It downloads nothing.

    unistream train experiments/smoke.py --workdir runs/smoke

It takes about two minutes on two CPU cores, mostly to compile, and learns both tasks. It is too
small to follow its voice prompt reliably.
"""

from unistream_jax.data.augment import Augmentation
from unistream_jax.recipes.corpus_stages import HumCorpusStage
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.unistream.batches import AsrTask, Source, TtsTask
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout
from unistream_jax.unistream.model import Sampling
from unistream_jax.unistream.objective import DiffusionTraining
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.recipes import two_stages
from unistream_jax.unistream.tokenizer_stages import LatentsStage, TokenizerStage


def training(steps: int) -> Training:
    return Training(steps, learning_rate=6e-3, warmup_share=0.05, checkpoint_every=100)


def experiment() -> Experiment:
    varied = Augmentation(
        delay=True, gain_db=15, noise=0.6, reorder=1.0, pause=0.05, speechless=0.15
    )
    tokenizer = SpectralConfig(
        encoder_blocks=0,
        decoder_blocks=0,
        fine_width=32,
        fine_blocks=0,
        coarse_width=64,
        coarse_blocks=1,
        phase_rounds=8,
    )
    stages = two_stages(
        PRESETS["toy"],
        AsrTask(
            sources=(Source("asr_latents"),), rows=8, row_length=64, layout=AsrLayout(window=20)
        ),
        TtsTask(
            sources=(Source("tts_latents"),),
            rows=8,
            row_length=64,
            layout=TimeAlignedLayout(voice_frames=4, window=20),
        ),
        tts_training=training(600),
        asr_training=training(300),
        unified_training=training(400),
        variant="both_teachers",
        diffusion=DiffusionTraining(draws=1, skew=2.0, feedback_noise=0.8, name_words=True),
        sampling=Sampling(steps=2, text_guidance=1.5, voice_guidance=2.5, temperature=0.0),
    )
    return Experiment(
        (
            HumCorpusStage(utterances=200),
            TokenizerStage(
                model=tokenizer,
                training=training(100),
                semantic_rows=8,
                semantic_augmentation=varied,
            ),
            LatentsStage(
                name="tts_latents",
                normalize_loudness=True,
                views=4,
                augmentation=Augmentation(delay=True, reorder=1.0),
            ),
            LatentsStage(
                name="asr_latents", normalize_loudness=False, views=8, augmentation=varied
            ),
            *stages,
        ),
        parallelism=Parallelism(cpu_devices=2),  # So that one host and two give the same result.
    )
