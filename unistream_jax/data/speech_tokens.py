"""The columns of a data set of speech tokens, and crops of it for the token-to-mel network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from unistream_jax.audio.mel import HOP, MEL_BINS, TYPICAL_LOG_MEL
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.share import Share
from unistream_jax.losses.work import Work

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    from unistream_jax.data.shards import Split

MELS_PER_TOKEN = 3
TOKEN_SAMPLES = MELS_PER_TOKEN * HOP
TOKEN_RATE = SAMPLE_RATE / TOKEN_SAMPLES
TOKEN_VALUES = MELS_PER_TOKEN * MEL_BINS
BATCH_MELS = 4096 * MELS_PER_TOKEN


def token_count(samples: int) -> int:
    return -(-samples // TOKEN_SAMPLES)


def token_bucket(mels: int) -> int:
    """The length that a clip is padded to, so that only each power of 2 compiles."""
    return MELS_PER_TOKEN * max(64, 1 << ((mels - 1) // MELS_PER_TOKEN).bit_length())


def token_columns(
    tokens: Int[np.ndarray, " tokens"],
    speaker: Float[np.ndarray, " speaker"],
    log_mel: Float[np.ndarray, "mels bins"] | None,
) -> dict[str, bytes]:
    columns = {"tokens": tokens.astype("<u2"), "speaker": speaker.astype("<f4")}
    if log_mel is not None:
        columns["mel"] = log_mel.astype("<f2")
    return {name: array.tobytes() for name, array in columns.items()}


@dataclass
class TokenSplit:
    split: "Split"

    def tokens(self, index: int) -> Int[np.ndarray, " tokens"]:
        return np.frombuffer(self.split.read("tokens", index), "<u2").astype(np.int32)

    def mel(self, index: int) -> Float[np.ndarray, "tokens values"]:
        return np.frombuffer(self.split.read("mel", index), "<f2").reshape(-1, TOKEN_VALUES)

    def voice(self, index: int, rng: np.random.Generator) -> Float[np.ndarray, " speaker"]:
        """The vector of any utterance by the same speaker, as a voice prompt would be."""
        same = self.split.speakers.of(index)
        other = int(same[rng.integers(len(same))]) if len(same) else index
        return np.frombuffer(self.split.read("speaker", other), "<f4")

    def crops(self, rows: int, length: int, key: tuple[int, ...], share: Share) -> "TokenCrops":
        crops = TokenCrops.empty(
            share.of(rows), length, len(self.voice(0, np.random.default_rng(0)))
        )
        for row, number in enumerate(crops.examples):
            rng = np.random.default_rng([*key, number])
            index = int(rng.integers(len(self.split)))
            tokens = self.tokens(index)
            # Clipped, so that both ends of an utterance get their share.
            spare = max(len(tokens) - length, 0)
            start = np.clip(rng.integers(-length // 4, spare + length // 4 + 1), 0, spare)
            span, size = slice(start, start + length), min(length, len(tokens))
            crops.tokens[row, :size], crops.present[row, :size] = tokens[span], True
            crops.mel[row, :size] = self.mel(index)[span].astype(np.float32) - TYPICAL_LOG_MEL
            crops.speaker[row] = self.voice(index, rng)
        return crops


class TokenCrops(NamedTuple):
    mel: Float[Any, "rows tokens values"]  # Three frames a token, less the typical level.
    tokens: Int[Any, "rows tokens"]
    present: Bool[Any, "rows tokens"]
    speaker: Float[Any, "rows speaker"]
    examples: Int[Any, " rows"]  # Keys each row's noise.

    @classmethod
    def empty(cls, rows: list[int], length: int, speaker: int) -> "TokenCrops":
        tokens = np.zeros((len(rows), length), np.int32)
        mel = np.zeros((*tokens.shape, TOKEN_VALUES), "f")
        voices = np.zeros((len(rows), speaker), "f")
        return cls(mel, tokens, tokens > 0, voices, np.array(rows, np.int32))

    def work(self) -> Work:
        return Work(self.present.sum() / TOKEN_RATE)
