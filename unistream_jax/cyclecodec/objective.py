"""CycleCodec's objectives: TiCodec's with speaker contrast, and then the cycle."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.cyclecodec.model import CycleCodec
from unistream_jax.data.speaker_crops import SpeakerCrops
from unistream_jax.layers.normed_conv import SINGULAR, refreshed_singular_vectors
from unistream_jax.layers.quantizers import (
    USAGE,
    Quantized,
    code_shares,
    perplexity,
    restart_dead_codes,
)
from unistream_jax.losses import codec as losses
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.gan import GAN_WEIGHTS, GanLosses, Speech, loss_mel
from unistream_jax.losses.term import Term

CODEC_WEIGHTS = GAN_WEIGHTS | {
    "vq": 10.0,
    "consistency": 5.0,
    "contrast": 1.0,
    "codes_in_use": 0.0,
    "code_perplexity": 0.0,
}
_ANALYSERS = ("cyclecodec/encoder/", "cyclecodec/quantizer/", "cyclecodec/aggregator/")
CYCLE_WEIGHTS = {"content_swap": 10.0, "speaker_swap": 5.0, "cycle_mel": 15.0}


class Reconstruction(NamedTuple):
    content: Float[Array, "rows frames code"]
    quantized: Quantized
    speaker: Float[Array, "rows speaker"]
    second_speaker: Float[Array, "rows speaker"]  # Of the utterance's other crop.
    speech: Speech


@dataclass(frozen=True)
class CodecObjective(Gan):
    """`params` holds `cyclecodec` and `discriminators`."""

    codec: CycleCodec
    critic: GanLosses
    cycle: bool = False
    other_crop_share: float = 0.0  # Of the speaker vector that the decoder is given.

    def init(self, key: PRNGKeyArray) -> PyTree:
        networks = {"cyclecodec": self.codec.config, "discriminators": self.critic.config}
        return {name: network.init_params(key) for name, network in networks.items()}

    @property
    def loss_weights(self) -> dict[str, float]:
        return CODEC_WEIGHTS | (CYCLE_WEIGHTS if self.cycle else {})

    def frozen(self, name: str) -> bool:
        return name.endswith((SINGULAR, USAGE)) or (self.cycle and name.startswith(_ANALYSERS))

    def generate(self, params: PyTree, batch: SpeakerCrops) -> Reconstruction:
        codec = self.codec.with_params(params["cyclecodec"])
        own, other = codec.analyse(batch.speech), codec.analyse(batch.other_crop)
        content = (own if batch.disguised is None else codec.analyse(batch.disguised)).content
        quantized = codec.quantizer(content)
        speaker = codec.speaker(own)
        second = codec.speaker(other)
        if self.other_crop_share:
            speaker += self.other_crop_share * (second - speaker)
        return Reconstruction(
            content, quantized, speaker, second, codec.decode(quantized.vectors, speaker)
        )

    def generator_terms(
        self, params: PyTree, batch: SpeakerCrops, made: Reconstruction, key: PRNGKeyArray
    ) -> dict[str, Term]:
        shares, one = code_shares(made.quantized.codes, self.codec.config.codes), jnp.ones(())
        terms = self.critic.generator_terms(params["discriminators"], batch.speech, made.speech) | {
            "vq": losses.vq_loss(made.content, made.quantized.chosen),
            "consistency": losses.segment_consistency(made.speaker, made.second_speaker),
            "contrast": losses.speaker_contrast(made.speaker, batch.speakers),
            "codes_in_use": Term(jnp.mean(shares > 0), one),
            "code_perplexity": Term(perplexity(shares), one),
        }
        return terms | (self.cycle_terms(params, batch, made, key) if self.cycle else {})

    def cycle_terms(
        self, params: PyTree, batch: SpeakerCrops, source: Reconstruction, key: PRNGKeyArray
    ) -> dict[str, Term]:
        """The encoder is frozen, but gradients pass through it to the decoder."""
        codec = self.codec.with_params(params["cyclecodec"])
        partners, differ = losses.swap_partners(batch.speakers, key)
        vectors, target = source.quantized.vectors, source.speaker[partners]
        heard = codec.analyse(codec.decode(vectors, target))
        heard_vectors = codec.quantizer(heard.content).vectors
        cycled = codec.decode(heard_vectors, source.speaker)
        return {
            "content_swap": losses.content_swap_loss(heard_vectors, vectors, differ),
            "speaker_swap": losses.speaker_swap_loss(codec.speaker(heard), target, differ),
            "cycle_mel": losses.cycle_mel_loss(loss_mel(cycled), loss_mel(batch.speech), differ),
        }

    def discriminator_terms(
        self, params: PyTree, batch: SpeakerCrops, made: Reconstruction
    ) -> dict[str, Term]:
        return self.critic.discriminator_terms(params["discriminators"], batch.speech, made.speech)

    def upkeep(self, params: PyTree, made: Reconstruction, key: PRNGKeyArray) -> dict[str, Array]:
        changes, quantizer = refreshed_singular_vectors(params), params["cyclecodec"]["quantizer"]
        if self.cycle:
            return changes
        restarted = restart_dead_codes(quantizer, made.content, made.quantized.codes, key)
        return changes | {f"cyclecodec/quantizer/{name}": x for name, x in restarted.items()}
