"""The spectral tokenizer's training objective."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import MEL_RATE
from unistream_jax.data.mel_batches import LabelledMels
from unistream_jax.data.rows import SEMANTIC_DIM
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.losses.speech_tokenizer import absolute_error, ctc_loss, latent_kl
from unistream_jax.losses.term import Term
from unistream_jax.losses.tokens import asr_cross_entropy, token_errors
from unistream_jax.losses.work import Work
from unistream_jax.models.speech_tokenizers.spectral import SpectralTokenizer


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
