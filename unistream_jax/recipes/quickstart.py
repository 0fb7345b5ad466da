"""The quickstart's experiment: a small Uni-Stream, trained from nothing on a Piper corpus."""

from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.tasks import AsrTask, Source, TtsTask
from unistream_jax.data.tts_layouts import TimeAlignedLayout
from unistream_jax.models.unistream.config import Sampling
from unistream_jax.models.unistream.objective import DiffusionTraining
from unistream_jax.models.unistream.presets import PRESETS
from unistream_jax.recipes.corpus_stages import PiperCorpusStage
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.recipes.latents_stage import LatentsStage
from unistream_jax.recipes.tokenizer_stage import TokenizerStage
from unistream_jax.recipes.two_stage import two_stages
from unistream_jax.train.config import Training

_ROOMS = Augmentation(
    tempo=0.12,
    warp=0.04,
    gain_db=20,
    colour_db=3,
    noise=0.4,
    low_pass=0.3,
    reorder=0.5,
    pause=0.06,
    speechless=0.03,
    jitter_seconds=0.03,
)


def _muon(steps: int, learning_rate: float) -> Training:
    return Training(steps, learning_rate, "muon", warmup_share=0.03, weight_decay=0.05)


def quickstart() -> Experiment:
    stages = two_stages(
        PRESETS["tiny"],
        AsrTask(
            sources=(Source("asr_latents"),), rows=8, row_length=128, layout=AsrLayout(window=24)
        ),
        TtsTask(
            sources=(Source("tts_latents"),),
            rows=8,
            row_length=128,
            layout=TimeAlignedLayout(voice_frames=10, window=28),
        ),
        tts_training=_muon(1000, 6e-3),
        asr_training=_muon(400, 6e-3),
        unified_training=_muon(500, 4e-3),
        diffusion=DiffusionTraining(draws=1, skew=2.0),
        sampling=Sampling(steps=4, text_guidance=1.5, voice_guidance=1.5, temperature=0.0),
    )
    return Experiment(
        (
            PiperCorpusStage(),
            TokenizerStage(training=_muon(600, 6e-3), semantic_augmentation=_ROOMS),
            LatentsStage(
                name="tts_latents", normalize_loudness=True, views=8, augmentation=Augmentation()
            ),
            LatentsStage(
                name="asr_latents", normalize_loudness=False, views=8, augmentation=_ROOMS
            ),
            *stages,
        )
    )
