"""Rows of one speaker's whole utterances with their spelling, for a CTC-trained tokenizer."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from unistream_jax.audio.mel import MEL_BINS, compress, mel_magnitudes
from unistream_jax.data.augment import Augmentation, Clip
from unistream_jax.data.index import Speakers
from unistream_jax.data.share import Share
from unistream_jax.data.speaker_crops import SpeakerPairs, cached_clips, levelled
from unistream_jax.data.speech_tokens import MELS_PER_TOKEN, TOKEN_RATE, TOKEN_SAMPLES
from unistream_jax.errors import UserError
from unistream_jax.losses.work import Work

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    from unistream_jax.data.shards import Split

SPELLING_CLASSES = 256  # UTF-8 bytes, which spell every language. Byte 0 is CTC's blank.
_TRIES = 6


class SpelledMels(NamedTuple):
    log_mel: Float[Any, "rows mels bins"]  # Frames of zeros are padding.
    spelling: Int[Any, "rows tokens"]
    counts: Int[Any, " rows"]
    speakers: Int[Any, " rows"]  # Rows 2n and 2n + 1 have the same.

    @classmethod
    def empty(cls, rows: int, tokens: int) -> "SpelledMels":
        log_mel = np.zeros((rows, tokens * MELS_PER_TOKEN, MEL_BINS), np.float32)
        return cls(log_mel, np.zeros((rows, tokens), np.int32), *np.zeros((2, rows), np.int32))

    def work(self) -> Work:
        return Work(self.log_mel.any(axis=-1).sum() / MELS_PER_TOKEN / TOKEN_RATE)


def spell(text: str) -> bytes:
    """Lower case and without punctuation. A space ends each word."""
    words = re.findall(r"\S+", "".join(map(_spoken, unicodedata.normalize("NFKC", text).lower())))
    return "".join(f"{word} " for word in words).encode()


def _spoken(character: str) -> str:
    return character if unicodedata.category(character)[0] in "LMN" else " " * (character != "'")


def centred_clip(split: "Split", index: int) -> Clip:
    return Clip(mel_magnitudes(levelled(split.audio(index))), split.labels[index].words)


def clip_text(clip: Clip, untimed_text: str) -> str:
    return " ".join(word.text for word in clip.words or ()) or untimed_text


@dataclass
class SpelledRows:
    """An utterance that is longer than a row, or has no transcript, is left out."""

    split: "Split"
    tokens: int
    augmentation: Augmentation

    def __post_init__(self) -> None:
        index = self.split.index
        fits = index["samples"] <= self.tokens * TOKEN_SAMPLES
        self.usable = np.flatnonzero(index["transcribed"] & fits)
        if not len(self.usable):
            raise UserError(
                f"{self.split.folder}: the split '{self.split.name}' has no transcribed utterance "
                f"that fits a row of {self.tokens / TOKEN_RATE:g} s"
            )
        self._pairs = SpeakerPairs(self.split, Speakers(index, self.usable))
        self._clip = cached_clips(self.split, lambda i: centred_clip(self.split, i), MEL_BINS)

    @classmethod
    def of(
        cls, splits: Mapping[str, "Split"], tokens: int, augmentation: Augmentation
    ) -> dict[str, Self]:
        """Only `train` is augmented."""
        own = {"train": augmentation}
        return {name: cls(x, tokens, own.get(name, Augmentation())) for name, x in splits.items()}

    @staticmethod
    def check_size(rows: int, tokens: int) -> None:
        if rows < 2 or rows % 2:
            raise UserError(f"rows must be even, since speakers come in pairs; not {rows}")
        if tokens < 1:
            raise UserError(f"row_tokens must be above 0, not {tokens}")

    def batch(self, rows: int, key: tuple[int, ...], share: Share) -> SpelledMels:
        held, (speakers, firsts) = share.of(rows), self._pairs.draw(rows, key)
        batch = SpelledMels.empty(len(held), self.tokens)
        batch.speakers[:] = speakers[held]
        for row, number in enumerate(held):
            rng, filled, spelling = np.random.default_rng([*key, 1, number]), 0, b""
            others = rng.choice(self._pairs.utterances[speakers[number]], _TRIES)
            for index in map(int, (firsts[number], *others)):
                room, plain = batch.log_mel.shape[1] - filled, self._clip(index)
                if len(plain.mel) <= room:
                    clip = self.augmentation(plain, rng)
                    clip = clip if len(clip.mel) <= room else plain
                    batch.log_mel[row, filled : filled + len(clip.mel)] = compress(clip.mel)
                    filled += len(clip.mel)
                    spelling += spell(clip_text(clip, self.split.labels[index].untimed_text))
            batch.counts[row] = len(spelling)  # The loss leaves out a row with too many.
            batch.spelling[row, : len(spelling)] = list(spelling[: self.tokens])
        return batch
