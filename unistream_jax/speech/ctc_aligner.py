"""The built-in aligner: a small CTC model over UTF-8 bytes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import BATCH_MELS, MEL_BINS, MELS_PER_TOKEN, TOKEN_RATE, token_bucket
from unistream_jax.audio.timebase import Samples
from unistream_jax.batching import in_buckets
from unistream_jax.data.ctc_batches import CTC_CLASSES, CtcBatch
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.labels.forced_alignment import Alphabet
from unistream_jax.layers.conv_stack import ConvStack, LogMel, by_token
from unistream_jax.losses.codec import ctc_loss
from unistream_jax.losses.objective import Forward, Objective
from unistream_jax.losses.term import Term
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive
from unistream_jax.threads import threaded


@register_part("ctc_aligner")
@dataclass(frozen=True)
class CtcAlignerConfig:
    """The architecture of the CTC aligner.

    Attributes:
        width: The number of channels in the convolution blocks.
        blocks: The number of convolution blocks.
    """

    width: int = 192
    blocks: int = 5

    def __post_init__(self) -> None:
        require_positive(self, "width", "blocks")

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        inputs = by_token(jnp.zeros((1, MELS_PER_TOKEN, MEL_BINS)))
        return ConvStack(self.width, self.blocks, CTC_CLASSES).init(key, *inputs)["params"]

    def apply(self, params: PyTree, log_mel: LogMel, dtype: Any = jnp.float32) -> Any:
        """Returns the logits of each 40 ms frame, and each block's hidden states."""
        network, (x, present) = ConvStack(self.width, self.blocks, CTC_CLASSES), by_token(log_mel)
        return network.apply({"params": params}, x.astype(dtype), present)


@dataclass(frozen=True)
class CtcAlignerObjective(Objective):
    """The aligner's CTC loss.

    Its `Forward` has the output `ctc_logits` and the hidden states `aligner`. Its `model` is a
    function of log-mel frames that returns both.
    """

    config: CtcAlignerConfig
    dtype: Any

    def forward(
        self, params: PyTree, constants: PyTree, batch: CtcBatch, key: PRNGKeyArray, record: bool
    ) -> tuple[dict[str, Term], Forward]:
        model = functools.partial(self.config.apply, params["speller"], dtype=self.dtype)
        logits, states = model(batch.log_mel)
        terms = {"ctc": ctc_loss(logits, batch.targets, batch.counts, batch.counts > 0)}
        return terms, Forward({"ctc_logits": logits}, {"aligner": states}, model)


class CtcAligner:
    """A trained aligner, which gives forced alignment its frame log-probabilities."""

    alphabet = Alphabet((), blank=0, separator=ord(" "), utf8=True)
    frame_seconds = 1 / TOKEN_RATE

    def __init__(self, config: CtcAlignerConfig, params: PyTree) -> None:
        scores = jax.jit(lambda params, mel: jax.nn.log_softmax(config.apply(params, mel)[0]))
        self._scores = functools.partial(scores, jax.device_put(params))

    def log_probs(self, clips: Sequence[Samples]) -> list[Float[np.ndarray, "frames symbols"]]:
        """Returns each clip's log-probabilities of the 256 bytes."""
        mels = list(threaded(functools.partial(clip_frames, on_mel=True), clips))
        padded = in_buckets(lambda x: np.asarray(self._scores(x)), mels, token_bucket, BATCH_MELS)
        return [x[: -(-len(mel) // MELS_PER_TOKEN)] for x, mel in zip(padded, mels, strict=True)]
