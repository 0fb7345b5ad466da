"""The stage that trains a vocoder, for any model that makes log-mel frames."""

from dataclasses import dataclass

import numpy as np

from unistream_jax.audio.mel import HOP, MEL_RATE
from unistream_jax.data.packing import Share
from unistream_jax.data.speaker_crops import SpeakerSampler
from unistream_jax.errors import UserError
from unistream_jax.layers.discriminators import WaveformDiscriminators
from unistream_jax.layers.execution import compute_dtype
from unistream_jax.layers.normed_conv import SINGULAR
from unistream_jax.losses.adversarial import GAN_WEIGHTS, GanLosses
from unistream_jax.losses.work import Work
from unistream_jax.recipes.experiment import DataStage, Run
from unistream_jax.recipes.model_stage import ModelStage
from unistream_jax.schema import require_range
from unistream_jax.speech.vocoder import Vocoder, VocoderConfig, VocoderObjective
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.weights.model_folder import ModelFolder


@dataclass(frozen=True, kw_only=True)
class VocoderStage(DataStage, ModelStage):
    """Trains a vocoder. A model whose export lists it in `parts` needs no phase reconstruction.

    Attributes:
        model: The vocoder's sizes.
        discriminators: The discriminators' sizes.
        rows: The batch size, in crops. It must be even.
        crop_frames: The length of a crop, at 75 frames a second.
    """

    name: str = "vocoder"
    model: VocoderConfig = VocoderConfig()
    discriminators: WaveformDiscriminators = WaveformDiscriminators()
    rows: int = 16
    crop_frames: int = 50

    adversarial = True

    def __post_init__(self) -> None:
        require_range(self, 8, 1024, "crop_frames")
        if self.rows < 2 or self.rows % 2:
            raise UserError(f"rows must be even and at least 2, not {self.rows}")

    def starting_point(self, run: Run) -> ModelFolder:
        return ModelFolder({"vocoder": self.model, "discriminators": self.discriminators})

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        dtype = compute_dtype(self.training.precision)
        return Learner(
            start.init_params,
            VocoderObjective(Vocoder(self.model, dtype), GanLosses(self.discriminators, dtype)),
            GAN_WEIGHTS,
            frozen=lambda name: name.endswith(SINGULAR),
            work=lambda crops: Work(len(crops) * self.crop_frames / MEL_RATE),
        )

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        rows = self.rows  # Or a worker process would have to import this stage's models.

        def batch(sampler: SpeakerSampler, key: tuple[int, ...]) -> np.ndarray:
            return (crops := sampler.batch(rows, key, share)).reshape(len(crops), -1)

        splits = run.data(self).training_splits
        samplers = {
            name: SpeakerSampler(split, self.crop_frames + 2, on_mel=False)
            for name, split in splits.items()
            if name == "train" or len(split.speakers)
        }
        return self.drawn(run, samplers, batch)

    def input_seconds(self, run: Run) -> float:
        return SpeakerSampler.seconds(self.rows, on_mel=False)

    def blank_batch(self, start: ModelFolder) -> np.ndarray:
        return np.zeros((self.rows, (self.crop_frames + 2) * HOP), np.float32)
