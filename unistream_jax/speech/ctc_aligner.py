"""A small CTC model that spells speech in UTF-8 bytes: the project's own aligner."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import BATCH_MELS, MEL_BINS, MELS_PER_TOKEN, TOKEN_RATE, token_bucket
from unistream_jax.audio.timebase import Samples
from unistream_jax.batching import in_buckets
from unistream_jax.data.ctc_batches import CTC_CLASSES, CtcBatch
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.labels.forced_alignment import Alphabet
from unistream_jax.layers.conv_stack import ConvStack, LogMel, by_token
from unistream_jax.losses.speech_tokenizer import ctc_loss
from unistream_jax.losses.term import Term
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive
from unistream_jax.threads import threaded


@register_part("ctc_aligner")
@dataclass(frozen=True)
class CtcAlignerConfig:
    width: int = 192
    blocks: int = 5

    def __post_init__(self) -> None:
        require_positive(self, "width", "blocks")

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return self._network.init(key, *by_token(jnp.zeros((1, MELS_PER_TOKEN, MEL_BINS))))[
            "params"
        ]

    def logits(
        self, params: PyTree, log_mel: LogMel, dtype: Any = jnp.float32
    ) -> Float[Array, "batch tokens classes"]:
        x, present = by_token(log_mel)
        return self._network.apply({"params": params}, x.astype(dtype), present)

    @property
    def _network(self) -> Any:
        return ConvStack(self.width, self.blocks, CTC_CLASSES)


@dataclass(frozen=True)
class CtcAlignerObjective:
    config: CtcAlignerConfig
    dtype: Any

    def __call__(
        self, params: PyTree, constants: PyTree, batch: CtcBatch, key: PRNGKeyArray
    ) -> dict[str, Term]:
        logits = self.config.logits(params["speller"], batch.log_mel, self.dtype)
        return {"ctc": ctc_loss(logits, batch.spelling, batch.counts, batch.counts > 0)}


class CtcAligner:
    alphabet = Alphabet((), blank=0, separator=ord(" "), utf8=True)
    frame_seconds = 1 / TOKEN_RATE

    def __init__(self, config: CtcAlignerConfig, params: PyTree) -> None:
        scores = jax.jit(lambda params, log_mel: jax.nn.log_softmax(config.logits(params, log_mel)))
        self._scores = functools.partial(scores, jax.device_put(params))

    def log_probs(self, clips: Sequence[Samples]) -> list[Float[np.ndarray, "frames symbols"]]:
        mels = list(threaded(functools.partial(clip_frames, on_mel=True), clips))
        padded = in_buckets(lambda x: np.asarray(self._scores(x)), mels, token_bucket, BATCH_MELS)
        return [x[: -(-len(mel) // MELS_PER_TOKEN)] for x, mel in zip(padded, mels, strict=True)]
