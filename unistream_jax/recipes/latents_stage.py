"""Runs the frozen speech tokenizer over a data set, once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.mel import HOP
from unistream_jax.audio.timebase import FRAME_SAMPLES
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.labels import Label
from unistream_jax.data.mel_batches import read_clip
from unistream_jax.data.row_source import encode_latents
from unistream_jax.data.shards import Split, write_data_set
from unistream_jax.errors import UserError
from unistream_jax.models.speech_tokenizers.batch_encoder import BatchEncoder
from unistream_jax.progress import tracked
from unistream_jax.recipes.experiment import DataStage, Run
from unistream_jax.schema import require_positive

_SORTED_FRAMES = 20_000  # Clips are sorted by length in groups of this size, to save padding.

View = tuple[Label, np.ndarray]  # Mel frames or samples, whichever the encoder reads.


@dataclass(frozen=True, kw_only=True)
class LatentsStage(DataStage):
    """Stores `views` augmented copies of each training utterance, and validation as it is.

    TTS wants `normalize_loudness`. ASR does not: a stream's loudness is unknown until it ends.
    """

    tokenizer: str = "tokenizer"
    normalize_loudness: bool
    views: int = 1
    augmentation: Augmentation | None = None
    output = "data"

    def __post_init__(self) -> None:
        require_positive(self, "views")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.tokenizer,)

    def run(self, run: Run) -> None:
        data, model = run.data(self), run.model(self.tokenizer)
        if model.config.speech_tokenizer is None:
            raise UserError(f"{self.name}: '{self.tokenizer}' has no speech tokenizer")
        encoder = BatchEncoder(model.config.speech_tokenizer, model.params["speech_tokenizer"])
        views = self._mel_views if encoder.reads_mel else self._waveform_views
        splits = [data["train"], *([data["validation"]] if "validation" in data.splits else [])]
        with write_data_set(run.output(self.name)) as writer:
            for split in splits:
                indices = tracked(range(len(split)), self.name, len(split))
                every_view = (v for i in indices for v in views(split, i, run.experiment.seed))
                for group in _groups(every_view):
                    labels, clips = zip(*group, strict=True)
                    for label, latents in zip(labels, encoder(clips), strict=True):
                        writer.add(split.name, label, latents=encode_latents(latents))

    def _mel_views(self, split: Split, index: int, seed: int) -> Iterator[View]:
        label, clip = split.labels[index], read_clip(split, index, self.normalize_loudness)
        if split.name != "train" or self.augmentation is None:
            yield label, clip.mel
            return
        rng = np.random.default_rng([seed, index])
        for _ in range(self.views):
            view = self.augmentation(clip, rng)
            yield replace(label, samples=len(view.mel) * HOP, words=view.words), view.mel

    def _waveform_views(self, split: Split, index: int, seed: int) -> Iterator[View]:
        augmentation = self.augmentation or Augmentation()
        if augmentation != Augmentation(gain_db=augmentation.gain_db):
            raise UserError(f"{self.name}: of the augmentations, only gain_db works on waveforms")
        samples = split.audio(index)
        samples = normalize_loudness(samples) if self.normalize_loudness else samples
        samples = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))
        rng, augments = (
            np.random.default_rng([seed, index]),
            split.name == "train" and self.augmentation,
        )
        for decibels in augmentation.gain_db * rng.uniform(-1, 1, self.views) if augments else [0]:
            louder = samples * np.float32(10 ** (decibels / 20))
            yield split.labels[index], louder / max(1, np.abs(louder).max())


def _groups(views: Iterator[View]) -> Iterator[list[View]]:
    group, frames = [], 0
    for view in views:
        group.append(view)
        frames += view[0].frames
        if frames >= _SORTED_FRAMES:
            yield group
            group, frames = [], 0
    if group:
        yield group
