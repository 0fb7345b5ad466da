"""Runs the frozen speech tokenizer over a data set, once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Float, PyTree

from unistream_jax.audio.mel import HOP, MEL_BINS, MELS_PER_FRAME, compress
from unistream_jax.data.augment import Augmentation, Mel
from unistream_jax.data.labels import Label
from unistream_jax.data.mel_batches import read_clip
from unistream_jax.data.row_source import encode_latents
from unistream_jax.data.shards import Split, write_data_set
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.progress import tracked
from unistream_jax.recipes.experiment import DataStage, Run
from unistream_jax.schema import require_positive
from unistream_jax.weights.model_folder import ModelFolder

_BATCH, _CHUNK_FRAMES = 64, 8
_SORTED_MELS = 200_000  # Clips are sorted by length in groups of this size, to save padding.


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
        data = run.data(self)
        encoder = MelEncoder(ModelFolder.open(run.output(self.tokenizer)))
        splits = [data["train"], *([data["validation"]] if "validation" in data.splits else [])]
        with write_data_set(run.output(self.name)) as writer:
            for split in splits:
                for group in _groups(self._views(split, run.experiment.seed)):
                    labels, mels = zip(*group, strict=True)
                    for label, latents in zip(labels, encoder(mels), strict=True):
                        writer.add(split.name, label, latents=encode_latents(latents))

    def _views(self, split: Split, seed: int) -> Iterator[tuple[Label, Mel]]:
        for index, label in enumerate(tracked(split.labels, self.name, len(split))):
            clip = read_clip(split, index, self.normalize_loudness)
            if split.name != "train" or self.augmentation is None:
                yield label, clip.mel
                continue
            rng = np.random.default_rng([seed, index])
            for _ in range(self.views):
                view = self.augmentation(clip, rng)
                yield replace(label, samples=len(view.mel) * HOP, words=view.words), view.mel


def _groups(views: Iterator[tuple[Label, Mel]]) -> Iterator[list[tuple[Label, Mel]]]:
    group, size = [], 0
    for view in views:
        group.append(view)
        size += len(view[1])
        if size >= _SORTED_MELS:
            yield group
            group, size = [], 0
    if group:
        yield group


class MelEncoder:
    """Streams batches of clips through the tokenizer in chunks, so that one shape is compiled."""

    def __init__(self, folder: ModelFolder) -> None:
        tokenizer = folder.config.speech_tokenizer.module()
        self._params = jax.device_put(folder.params["speech_tokenizer"])
        chunk = np.zeros((_BATCH, _CHUNK_FRAMES * MELS_PER_FRAME, MEL_BINS), np.float32)
        self._start = empty_state(tokenizer, "encode_mel", self._params, chunk)

        def step(params: PyTree, state: PyTree, mel: jax.Array) -> tuple[jax.Array, PyTree]:
            latents, state = apply_streaming(tokenizer, "encode_mel", params, state, compress(mel))
            return jax.numpy.concatenate(latents, axis=-1), state

        self._step = jax.jit(step)

    def __call__(self, mels: Sequence[Mel]) -> list[Float[np.ndarray, "frames features"]]:
        results: dict[int, np.ndarray] = {}
        order = iter(sorted(range(len(mels)), key=lambda index: -len(mels[index])))
        while batch := list(itertools.islice(order, _BATCH)):
            state, chunks, size = self._start, [], _CHUNK_FRAMES * MELS_PER_FRAME
            for start in range(0, len(mels[batch[0]]), size):
                chunk = np.zeros((_BATCH, size, MEL_BINS), np.float32)
                for row, index in enumerate(batch):
                    piece = mels[index][start : start + size]
                    chunk[row, : len(piece)] = piece
                latents, state = self._step(self._params, state, chunk)
                chunks.append(latents)
            whole = np.concatenate(chunks, axis=1)
            for row, index in enumerate(batch):
                results[index] = whole[row, : len(mels[index]) // MELS_PER_FRAME]
        return [results[index] for index in range(len(mels))]
