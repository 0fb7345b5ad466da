"""The spectral speech tokenizer's batches and training objective."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.mel import (
    MEL_BINS,
    MEL_RATE,
    MELS_PER_FRAME,
    clip_mel_magnitudes,
    compress,
)
from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.augment import Augmentation, Mel, TimedClip
from unistream_jax.data.index import Indices
from unistream_jax.data.shards import Split
from unistream_jax.data.utterance import Word
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.losses.speech_tokenizer import absolute_error, ctc_loss, latent_kl
from unistream_jax.losses.term import Term
from unistream_jax.losses.tokens import asr_cross_entropy, token_errors
from unistream_jax.losses.work import Work
from unistream_jax.speech.spectral import SpectralTokenizer
from unistream_jax.speech.tokenizer import SEMANTIC_DIM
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


def read_clip(split: Split, index: int, normalize: bool = True) -> TimedClip:
    samples = split.audio(index)
    mel = clip_mel_magnitudes(normalize_loudness(samples) if normalize else samples)
    return TimedClip(mel, split.labels[index].words)


@dataclass
class MelRows:
    """Draws rows of `frames` latent frames, filled with clips one after another."""

    split: Split
    text: TextTokenizer
    frames: int

    def __post_init__(self) -> None:
        capacity = int(_CACHED_SECONDS * len(self.split) / self.split.summary.seconds)
        self._clip: Callable[[int], TimedClip] = functools.lru_cache(capacity)(
            functools.partial(read_clip, self.split)
        )
        self._transcribed = np.flatnonzero(self.split.index["words"] > 0)

    def _clips(
        self, indices: Sequence[int] | Indices, augmentation: Augmentation, rng: np.random.Generator
    ) -> Iterator[TimedClip]:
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


def _excerpt(clip: TimedClip, seconds: float, rng: np.random.Generator) -> TimedClip:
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
    return TimedClip(clip.mel[round(start * MEL_RATE) : round(end * MEL_RATE) + 1], words)


class TokenizerBatch(NamedTuple):
    """The VAE learns from lightly augmented rows; the semantic encoder from harder ones."""

    log_mel: Float[Any, "rows mels bins"]
    examples: Int[Any, " rows"]  # Keys each row's noise.
    labelled: LabelledMels

    def work(self) -> Work:
        return Work(sum(math.prod(x.log_mel.shape[:2]) for x in (self, self.labelled)) / MEL_RATE)


@dataclass(frozen=True)
class SpectralObjective:
    """Beside CTC, frame-level heads use the word times. They make the features say when a word
    ends, which the streaming layouts need, and they skip CTC's slow start. No head is kept.
    """

    tokenizer: SpectralTokenizer
    classes: int
    dtype: Any = jnp.float32

    def init(self, key: PRNGKeyArray) -> PyTree:
        weights = self.tokenizer.config.init_params(key)
        sizes = {"ctc": self.classes, "speaking": self.classes, "ended": self.classes, "timing": 2}
        heads = {name: jnp.zeros((SEMANTIC_DIM, size)) for name, size in sizes.items()}
        return {"speech_tokenizer": weights, "heads": heads}

    def __call__(
        self, params: PyTree, constants: PyTree, batch: TokenizerBatch, key: PRNGKeyArray
    ) -> dict[str, Term]:
        def apply(method: str, x: Array) -> Array:
            weights = params["speech_tokenizer"]
            return apply_streaming(self.tokenizer, method, weights, {}, x.astype(self.dtype))[0]

        def sample(mean: Array, example: Array) -> Array:
            noise = jax.random.normal(jax.random.fold_in(key, example), (mean.size + 1,))
            return mean + self.tokenizer.latent_noise * noise[0] * noise[1:].reshape(mean.shape)

        mean = apply("acoustic_mean", batch.log_mel)
        decoded = apply("decode_mel", jax.vmap(sample)(mean, batch.examples))
        rows = batch.labelled
        features = apply("semantic_features", rows.log_mel)
        logits = {
            name: features @ head.astype(self.dtype) for name, head in params["heads"].items()
        }
        known = jnp.broadcast_to(rows.transcribed[:, None], rows.ended.shape)
        return {
            "mel": absolute_error(decoded, batch.log_mel, jnp.ones(decoded.shape[:2], bool)),
            "kl": latent_kl(mean, jnp.ones(mean.shape[:2], bool)),
            "ctc": ctc_loss(logits["ctc"], rows.labels, rows.counts, rows.transcribed),
            "speaking": asr_cross_entropy(logits["speaking"], rows.speaking, known),
            "ended": asr_cross_entropy(logits["ended"], rows.ended, known),
            "timing": absolute_error(logits["timing"], rows.timing, known),
            "speaking_errors": token_errors(logits["speaking"], rows.speaking, known),
        }
