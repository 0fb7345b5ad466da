"""CycleCodec's batches: two crops of each utterance, and perturbations of their speaker."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from unistream_jax.audio.harmonics import smoothing
from unistream_jax.audio.mel import MEL_BINS, MEL_RATE, Speech, mel_edges
from unistream_jax.data.augment import Mel, smooth_curve
from unistream_jax.data.packing import Share
from unistream_jax.data.speaker_crops import SpeakerSampler, random_crop
from unistream_jax.losses.work import Work
from unistream_jax.schema import require_range

if TYPE_CHECKING:  # The objective imports this module, and runs without the record libraries.
    from unistream_jax.data.shards import Split

_LOG_MEL_PER_DB = np.log(10) / 40


class SpeakerCrops(NamedTuple):
    """A batch. A frame holds 320 samples or 80 log-mel bins, and frames of zeros are padding.

    Attributes:
        speech: A crop of each row's utterance, as `[rows, frames, values]`.
        other_crop: Another crop of the same utterance, which may overlap the first.
        speakers: Each row's speaker, as an index into the split's speakers.
        perturbed: `speech` in another voice, for the content encoder, if the stage asks for it.
    """

    speech: Speech
    other_crop: Speech
    speakers: Int[Any, " rows"]
    perturbed: Speech | None = None

    def work(self) -> Work:
        """Returns the batch's seconds of audio."""
        return Work(math.prod(self.speech.shape[:2]) / MEL_RATE)


@dataclass(frozen=True)
class SpeakerPerturbation:
    """Changes the voice in log-mel frames, and keeps the words and the pitch.

    Attributes:
        formant_semitones: The largest shift of the formants, up or down.
        colour_db: The standard deviation of a smooth random equaliser.
    """

    formant_semitones: float = 0.0
    colour_db: float = 0.0

    def __post_init__(self) -> None:
        require_range(self, 0, 24, "formant_semitones", "colour_db")

    def __call__(self, log_mel: Mel, rng: np.random.Generator) -> Mel:
        hertz, bins = mel_edges()[1:-1], np.arange(MEL_BINS)
        ratio = 2 ** (rng.uniform(-1, 1) * self.formant_semitones / 12)
        shift = np.maximum(1 - np.abs(bins[:, None] - np.interp(hertz * ratio, hertz, bins)), 0)
        change = log_mel @ (smoothing() @ (shift - np.eye(MEL_BINS))).astype(np.float32)
        colour = (self.colour_db * _LOG_MEL_PER_DB * smooth_curve(rng)).astype(np.float32)
        return np.maximum(log_mel + change + colour, 0) * log_mel.any(axis=1, keepdims=True)


@dataclass
class CodecSampler:
    """Draws `SpeakerCrops`. `CodecStage` describes the two perturbations."""

    split: "Split"
    frames: int
    on_mel: bool
    disguise: SpeakerPerturbation | None = None
    new_voices: SpeakerPerturbation | None = None

    def __post_init__(self) -> None:
        self._sampler = SpeakerSampler(self.split, self.frames, self.on_mel)

    def batch(self, rows: int, key: tuple[int, ...], share: Share = Share()) -> SpeakerCrops:
        """Returns the share's rows of the batch that this key selects."""
        drawn = []
        for speaker, clip, rng in self._sampler.utterances(rows, key, share):
            crops = [random_crop(clip, self.frames, rng) for _ in range(2)]
            if self.new_voices:
                seed = [*key, 2, int(speaker)]
                crops = [self.new_voices(crop, np.random.default_rng(seed)) for crop in crops]
            perturbed = [self.disguise(crops[0], rng)] if self.disguise else []
            drawn.append([*crops, speaker, *perturbed])
        return SpeakerCrops(*map(np.stack, zip(*drawn, strict=True)))
