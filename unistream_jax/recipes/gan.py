"""The GAN stages' optimiser, and the codec's learner."""

import math

from jaxtyping import PyTree

from unistream_jax.data.speaker_crops import SpeakerCrops
from unistream_jax.models.cyclecodec.objective import CodecObjective
from unistream_jax.train.config import Training
from unistream_jax.train.state import Learner


def gan_training(
    steps: int, learning_rate: float = 2e-4, epoch_steps: float = math.inf
) -> Training:
    """TiCodec's: Adam without warm-up or clipping, 2% slower with each epoch."""
    return Training(
        steps,
        learning_rate,
        warmup_share=0,
        decay="exponential",
        final_share=0.98 ** (steps / epoch_steps),
        betas=(0.5, 0.9),
        weight_decay=0,
        clip_norm=None,
    )


def codec_learner(objective: CodecObjective, start: PyTree) -> Learner:
    return Learner(
        objective.init,
        objective,
        objective.loss_weights,
        start,
        frozen=objective.frozen,
        work=SpeakerCrops.work,
    )
