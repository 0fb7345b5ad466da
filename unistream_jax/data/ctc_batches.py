"""Batches for CTC training. A row holds whole utterances of one speaker, and their text."""

import functools
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from unistream_jax.audio.mel import (
    HOP,
    MEL_BINS,
    MELS_PER_TOKEN,
    TOKEN_RATE,
    TOKEN_SAMPLES,
    compress,
    fast_mel_magnitudes,
    token_count,
)
from unistream_jax.data import costs
from unistream_jax.data.augment import Augmentation, Mel, TimedClip
from unistream_jax.data.index import Indices, SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.packing import Share
from unistream_jax.data.speaker_crops import Clips, SpeakerPairs, levelled
from unistream_jax.errors import NO_TRANSCRIPT, Rejected, UserError
from unistream_jax.losses.work import Work

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    from unistream_jax.data.shards import Split

CTC_CLASSES = 256  # UTF-8 bytes cover every language. Byte 0 is CTC's blank.
_TRIES = 6
_FILLED = 0.85  # The share of a row that is not padding, on average.
_MAGNITUDES = "magnitudes"


class CtcBatch(NamedTuple):
    """A batch for the CTC aligner, or for FlashTTS's speech tokenizer.

    Attributes:
        log_mel: The input. Frames of zeros are padding.
        targets: The UTF-8 bytes of each row's text.
        counts: The number of bytes in each row's text.
        speakers: Each row's speaker. Rows 2n and 2n + 1 have the same one.
    """

    log_mel: Float[Any, "rows mels bins"]
    targets: Int[Any, "rows tokens"]
    counts: Int[Any, " rows"]
    speakers: Int[Any, " rows"]

    @classmethod
    def empty(cls, rows: int, tokens: int) -> "CtcBatch":
        log_mel = np.zeros((rows, tokens * MELS_PER_TOKEN, MEL_BINS), np.float32)
        return cls(log_mel, np.zeros((rows, tokens), np.int32), *np.zeros((2, rows), np.int32))

    def work(self) -> Work:
        return Work(self.log_mel.any(axis=-1).sum() / MELS_PER_TOKEN / TOKEN_RATE)


def ctc_targets(text: str) -> bytes:
    """Returns the text in lower case and without punctuation. A space ends each word."""
    words = "".join(map(_ctc_character, unicodedata.normalize("NFKC", text).lower())).split()
    return "".join(f"{word} " for word in words).encode()


@functools.cache
def _ctc_character(character: str) -> str:
    return character if unicodedata.category(character)[0] in "LMN" else " " * (character != "'")


def _centred_mel(flac: bytes) -> Mel:
    from unistream_jax.audio.files import decode_flac  # Late: models run without soundfile.

    return fast_mel_magnitudes(levelled(decode_flac(flac)))


def centred_clip(split: "Split", index: int) -> TimedClip:
    """Returns an utterance's centred mel magnitudes, with its word timestamps."""
    return TimedClip(_centred_mel(split.read("audio", index)), split.labels[index].words)


def magnitude_columns(mel: Mel) -> dict[str, bytes]:
    """Stores mel magnitudes in fp32, so that their batches equal those made from the audio."""
    return {_MAGNITUDES: mel.astype("<f4").tobytes()}


def _stored_mel(record: bytes) -> Mel:
    return np.frombuffer(record, "<f4").reshape(-1, MEL_BINS)


def _usable(split: "Split", tokens: int) -> Indices:
    fits = split.index["samples"] <= tokens * TOKEN_SAMPLES
    return np.flatnonzero(split.index["transcribed"] & fits)


def require_ctc_length(label: Label, tokens: int) -> None:
    """Raises `Rejected` for an utterance that no row holds, or with too much text for CTC."""
    if not label.text:
        raise Rejected(NO_TRANSCRIPT)
    if label.samples > tokens * TOKEN_SAMPLES:
        raise Rejected(f"longer than a row of {tokens}")
    if len(ctc_targets(label.text)) > token_count(label.samples):
        raise Rejected(f"over {TOKEN_RATE:g} bytes of text a second")


@dataclass
class CtcSampler:
    """Draws batches from a split. It skips utterances longer than a row, or without text."""

    split: "Split"
    tokens: int
    augmentation: Augmentation
    stored: bool = False  # The split has `magnitude_columns` in place of audio.

    def __post_init__(self) -> None:
        index, self.usable = self.split.index, _usable(self.split, self.tokens)
        if not len(self.usable):
            raise UserError(
                f"{self.split.folder}: the split '{self.split.name}' has no transcribed utterance "
                f"that fits a row of {self.tokens / TOKEN_RATE:g} s"
            )
        self._pairs = SpeakerPairs(self.split, SpeakerIndex(index, self.usable))
        column, read = (_MAGNITUDES, _stored_mel) if self.stored else ("audio", _centred_mel)
        self._clips = Clips(self.split, column, read, MEL_BINS)

    @classmethod
    def of(
        cls,
        splits: Mapping[str, "Split"],
        tokens: int,
        augmentation: Augmentation,
        stored: bool = False,
    ) -> dict[str, Self]:
        """Returns a sampler for `train`, and an unaugmented one for each other usable split."""
        own = {"train": augmentation}
        return {
            name: cls(x, tokens, own.get(name, Augmentation()), stored)
            for name, x in splits.items()
            if name == "train" or len(_usable(x, tokens))
        }

    @staticmethod
    def check_size(rows: int, tokens: int) -> None:
        if rows < 2 or rows % 2:
            raise UserError(f"rows must be even, since speakers come in pairs; not {rows}")
        if tokens < 1:
            raise UserError(f"row_tokens must be above 0, not {tokens}")

    @staticmethod
    def seconds(rows: int, tokens: int, stored: bool = False) -> float:
        """Estimates the CPU seconds that building a batch takes."""
        computing = 0 if stored else costs.AUDIO_SECOND + costs.MEL_SECOND
        return rows * tokens / TOKEN_RATE * _FILLED * (computing + costs.AUGMENTED_SECOND)

    def batch(self, rows: int, key: tuple[int, ...], share: Share) -> CtcBatch:
        """Returns this host's share of the batch that `key` selects."""
        held, (speakers, firsts) = share.of(rows), self._pairs.draw(rows, key)
        batch = CtcBatch.empty(len(held), self.tokens)
        batch.speakers[:] = speakers[held]
        rngs = [np.random.default_rng([*key, 1, number]) for number in held]
        tried = [
            [int(firsts[n]), *rng.choice(self._pairs.utterances[speakers[n]], _TRIES).tolist()]
            for n, rng in zip(held, rngs, strict=True)
        ]
        likely = [index for indices in tried for index in self._fitting(indices)]
        labels = dict(zip(likely, self.split.read_labels(likely), strict=True))
        read = functools.lru_cache(2 * (1 + _TRIES))(self._clips.reader(likely))  # For a pair.
        for row, (indices, rng) in enumerate(zip(tried, rngs, strict=True)):
            filled, targets = 0, b""
            for index in indices:
                if self._mels(index) <= (room := batch.log_mel.shape[1] - filled):
                    label = labels.get(index) or self.split.labels[index]
                    clip = self.augmentation(plain := TimedClip(read(index), label.words), rng)
                    clip = clip if len(clip.mel) <= room else plain
                    batch.log_mel[row, filled : filled + len(clip.mel)] = compress(clip.mel)
                    filled += len(clip.mel)
                    text = " ".join(word.text for word in clip.words or ()) or label.untimed_text
                    targets += ctc_targets(text)
            batch.counts[row] = len(targets)  # The loss leaves out a row with too many.
            batch.targets[row, : len(targets)] = list(targets[: self.tokens])
        return batch

    def _mels(self, index: int) -> int:
        return -(-int(self.split.index["samples"][index]) // HOP)

    def _fitting(self, indices: list[int]) -> Iterator[int]:
        """Yields the utterances that a row takes, unless augmentation changes their lengths."""
        room = self.tokens * MELS_PER_TOKEN
        for index in indices:
            if (mels := self._mels(index)) <= room:
                room -= mels
                yield index
