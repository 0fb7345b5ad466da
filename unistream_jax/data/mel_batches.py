"""Fixed-length log-mel rows for training the spectral tokenizer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.mel import (
    MEL_BINS,
    MEL_RATE,
    MELS_PER_FRAME,
    clip_mel_magnitudes,
    compress,
)
from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.corpora.utterance import Word
from unistream_jax.data.augment import Augmentation, Clip, Mel
from unistream_jax.data.index import Indices
from unistream_jax.data.shards import Split
from unistream_jax.text.tokenizer import TextTokenizer

_TIMING_FRAMES = 3  # Longer times count as this long.
_CACHED_SECONDS = 40_000  # About 1 GB of mel frames.


class LabelledMels(NamedTuple):
    """Classes are token ids plus 1; 0 is the blank, or no word."""

    log_mel: Float[Any, "*rows mels bins"]
    labels: Int[Any, "*rows frames"]  # The row's tokens in order, then padding.
    counts: Int[Any, "*rows"]
    speaking: Int[Any, "*rows frames"]  # The token that is being said as each frame starts.
    ended: Int[Any, "*rows frames"]  # The last token of the word that ended in the frame before.
    # At each frame's end: frames since a word ended, and until the word under way will.
    timing: Float[Any, "*rows frames 2"]
    transcribed: Bool[Any, "*rows"]

    @classmethod
    def empty(cls, rows: int, frames: int) -> "LabelledMels":
        log_mel = np.zeros((rows, frames * MELS_PER_FRAME, MEL_BINS), np.float32)
        classes, counts = np.zeros((rows, frames), np.int32), np.zeros(rows, np.int32)
        timing = np.zeros((rows, frames, 2), np.float32)
        return cls(log_mel, classes, counts, classes, classes, timing, counts > 0)


def read_clip(split: Split, index: int, normalize: bool = True) -> Clip:
    samples = split.audio(index)
    mel = clip_mel_magnitudes(normalize_loudness(samples) if normalize else samples)
    return Clip(mel, split.labels[index].words)


@dataclass
class MelRows:
    """Draws rows of `frames` latent frames, filled with clips one after another."""

    split: Split
    text: TextTokenizer
    frames: int

    def __post_init__(self) -> None:
        capacity = int(_CACHED_SECONDS * len(self.split) / self.split.summary.seconds)
        self._clip: Callable[[int], Clip] = functools.lru_cache(capacity)(
            functools.partial(read_clip, self.split)
        )
        self._transcribed = np.flatnonzero(self.split.index["words"] > 0)

    def _clips(
        self, indices: Sequence[int] | Indices, augmentation: Augmentation, rng: np.random.Generator
    ) -> Iterator[Clip]:
        while True:
            clip = self._clip(int(indices[int(rng.integers(len(indices)))]))
            yield augmentation(_excerpt(clip, self.frames / FRAME_RATE, rng), rng)

    def plain(
        self, augmentation: Augmentation, rng: np.random.Generator
    ) -> Float[np.ndarray, "mels bins"]:
        mels: list[Mel] = []
        length = self.frames * MELS_PER_FRAME
        clips = self._clips(range(len(self.split)), augmentation, rng)
        while sum(map(len, mels)) < length:
            mels.append(next(clips).mel)
        return compress(np.concatenate(mels)[:length])

    def labelled(self, augmentation: Augmentation, rng: np.random.Generator) -> LabelledMels:
        """The row ends after its last whole word, a frame early so that the word can be seen."""
        mel = np.zeros((self.frames * MELS_PER_FRAME, MEL_BINS), np.float32)
        speaking, ended = np.zeros((2, self.frames), np.int32)
        timing = np.full((self.frames, 2), _TIMING_FRAMES, np.float32)
        frame_ends = np.arange(1, self.frames + 1)
        labels: list[int] = []
        clips = self._clips(self._transcribed, augmentation, rng)
        filled, full = 0, not len(self._transcribed)
        while not full:
            clip, offset = next(clips), filled / MEL_RATE
            length = len(clip.mel)
            for word in clip.words or ():
                start, end = (offset + word.start) * FRAME_RATE, (offset + word.end) * FRAME_RATE
                classes = [token + 1 for token in self.text.encode_word(word.text)]
                if end > self.frames - 1 or len(labels) + len(classes) > self.frames:
                    length, full = round(word.start * MEL_RATE) + 1, True
                    break
                if classes:
                    labels += classes
                    ended[int(np.ceil(end))] = classes[-1]
                    timing[frame_ends >= end, 0] = frame_ends[frame_ends >= end] - end
                    under_way = (frame_ends > start) & (frame_ends < end)
                    timing[under_way, 1] = end - frame_ends[under_way]
                    inside = np.arange(int(np.ceil(start)), int(np.ceil(end)))
                    share = (inside - start) / max(end - start, 1e-6)
                    speaking[inside] = np.array(classes)[(share * len(classes)).astype(int)]
            piece = clip.mel[: min(length, len(mel) - filled)]
            mel[filled : filled + len(piece)] = piece
            filled += len(piece)
            full |= filled >= len(mel)
        padded = np.array(labels + [0] * (self.frames - len(labels)), np.int32)
        transcribed = np.bool_(len(self._transcribed))
        return LabelledMels(
            compress(mel),
            padded,
            np.int32(len(labels)),
            speaking,
            ended,
            np.minimum(timing, _TIMING_FRAMES),
            transcribed,
        )


def _excerpt(clip: Clip, seconds: float, rng: np.random.Generator) -> Clip:
    """About `seconds` of a longer clip, cut between words where there are any."""
    spare = len(clip.mel) / MEL_RATE - seconds
    if spare <= 0:
        return clip
    start = float(np.clip(rng.uniform(-0.5 * seconds, spare + 0.5 * seconds), 0, spare))
    end, words = start + seconds, clip.words
    if words:
        start = min([start, *(word.start for word in words if word.end > start)])
        end = max([end, *(word.end for word in words if word.start < end)])
        inside = (word for word in words if word.end > start and word.start < end)
        words = tuple(Word(word.text, word.start - start, word.end - start) for word in inside)
    return Clip(clip.mel[round(start * MEL_RATE) : round(end * MEL_RATE) + 1], words)
