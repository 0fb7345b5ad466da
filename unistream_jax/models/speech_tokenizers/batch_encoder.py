"""Encodes many clips of any length with one compiled shape."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from unistream_jax.audio.mel import MEL_BINS, MELS_PER_FRAME, compress
from unistream_jax.audio.timebase import FRAME_SAMPLES
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig
from unistream_jax.models.speech_tokenizers.vibevoice import VibeVoiceConfig

_CHUNK_FRAMES = 8


class BatchEncoder:
    """Streams batches of clips through a tokenizer, chunk by chunk.

    Clips cover whole frames: mel magnitudes if `reads_mel`, or else samples.
    """

    def __init__(self, config: SpectralConfig | VibeVoiceConfig, params: PyTree) -> None:
        tokenizer, self.reads_mel = config.module(), isinstance(config, SpectralConfig)
        method = "encode_mel" if self.reads_mel else "encode"
        self._per_frame, *step_shape = (
            (MELS_PER_FRAME, MEL_BINS) if self.reads_mel else (FRAME_SAMPLES,)
        )
        # A few waveforms keep a CPU busy, and more would only add padding.
        clips = 64 if self.reads_mel or jax.default_backend() != "cpu" else 8
        self._shape = (clips, _CHUNK_FRAMES * self._per_frame, *step_shape)
        encoders = {part: weights for part, weights in params.items() if part != "decoder"}
        self._params = jax.tree.map(lambda x: jnp.asarray(np.asarray(x, np.float32)), encoders)
        self._start = empty_state(
            tokenizer, method, self._params, np.zeros(self._shape, np.float32)
        )

        def step(params: PyTree, state: PyTree, chunk: jax.Array) -> tuple[jax.Array, PyTree]:
            inputs = compress(chunk) if self.reads_mel else chunk
            latents, state = apply_streaming(tokenizer, method, params, state, inputs)
            return jnp.concatenate(latents, axis=-1), state

        self._step = jax.jit(step)

    def __call__(self, clips: Sequence[np.ndarray]) -> list[Float[np.ndarray, "frames features"]]:
        results: dict[int, np.ndarray] = {}
        rows, size = self._shape[:2]
        order = iter(sorted(range(len(clips)), key=lambda index: -len(clips[index])))
        while batch := list(itertools.islice(order, rows)):
            state, chunks = self._start, []
            for start in range(0, len(clips[batch[0]]), size):
                chunk = np.zeros(self._shape, np.float32)
                for row, index in enumerate(batch):
                    piece = clips[index][start : start + size]
                    chunk[row, : len(piece)] = piece
                latents, state = self._step(self._params, state, chunk)
                chunks.append(latents)
            whole = np.concatenate(chunks, axis=1)
            for row, index in enumerate(batch):
                results[index] = whole[row, : len(clips[index]) // self._per_frame]
        return [results[index] for index in range(len(clips))]
