"""CycleCodec's objectives: TiCodec's with speaker contrast, and then the cycle."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import Speech
from unistream_jax.cyclecodec.batches import SpeakerCrops
from unistream_jax.cyclecodec.model import CycleCodec
from unistream_jax.cyclecodec.paper import CODEC_WEIGHTS, CYCLE_WEIGHTS
from unistream_jax.layers.hifigan import HiddenStates
from unistream_jax.layers.normed_conv import SINGULAR, refreshed_singular_vectors
from unistream_jax.layers.quantizers import USAGE, Quantized, code_shares, restart_dead_codes
from unistream_jax.losses import codec as losses
from unistream_jax.losses.adversarial import Gan, GanLosses, loss_mel
from unistream_jax.losses.objective import Forward
from unistream_jax.losses.term import Term
from unistream_jax.train.state import Learner

_LOGGED_ONLY = {"codes_in_use": 0.0, "code_perplexity": 0.0}
_ENCODING = ("cyclecodec/encoder/", "cyclecodec/quantizer/", "cyclecodec/aggregator/")


class Reconstruction(NamedTuple):
    """The generator's result for a batch. The compiler drops what no loss reads."""

    content: Float[Array, "rows frames code"]
    quantized: Quantized
    speaker: Float[Array, "rows speaker"]
    other_speaker: Float[Array, "rows speaker"]  # From the utterance's other crop.
    speech: Speech
    hidden_states: dict[str, HiddenStates]


@dataclass(frozen=True)
class CodecObjective(Gan):
    """The objective of both stages. `params` holds `cyclecodec` and `discriminators`.

    A custom loss gets a `SpeakerCrops` batch, and a `Forward` with the bound `CycleCodec` as
    `model` and with these outputs and hidden states:

    - `content`: the encoder's output before quantization, `[rows, frames, code_width]`.
    - `codes`: the quantizer's indices, `[rows, frames]`.
    - `speaker`: the vector that the decoder got, `[rows, features]`.
    - `fake`: the reconstruction, in the shape of `batch.speech`.
    - `encoder` and `decoder`: the output of each block, or of each resampling stage of a waveform
      codec. The encoder's are of the pass behind `content`, and end at the frame rate.

    Attributes:
        codec: The generator.
        gan_losses: The discriminators and their losses.
        cycle: Whether to add the cycle losses, and to freeze all of the codec but its decoder.
        other_crop_share: The other crop's share in the speaker vector that the decoder gets.
    """

    codec: CycleCodec
    gan_losses: GanLosses
    cycle: bool = False
    other_crop_share: float = 0.0

    def init(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights."""
        networks = {"cyclecodec": self.codec.config, "discriminators": self.gan_losses.config}
        return {name: network.init_params(key) for name, network in networks.items()}

    def learner(self, start: PyTree) -> Learner:
        """Returns what a `Trainer` needs to train this objective from these weights."""
        weights = CODEC_WEIGHTS | _LOGGED_ONLY | (CYCLE_WEIGHTS if self.cycle else {})
        return Learner(self.init, self, weights, start, frozen=self._frozen, work=SpeakerCrops.work)

    def _frozen(self, name: str) -> bool:
        return name.endswith((SINGULAR, USAGE)) or (self.cycle and name.startswith(_ENCODING))

    def generate(self, params: PyTree, batch: SpeakerCrops) -> Reconstruction:
        codec = self.codec.with_params(params["cyclecodec"])
        own, other = codec.analyse(batch.speech), codec.analyse(batch.other_crop)
        source = own if batch.perturbed is None else codec.analyse(batch.perturbed)
        quantized = codec.quantizer(source.content)
        speaker, other_speaker = codec.speaker(own), codec.speaker(other)
        if self.other_crop_share:
            speaker += self.other_crop_share * (other_speaker - speaker)
        speech, decoder_states = codec.decoder(quantized.vectors.astype(codec.dtype), speaker)
        states = {"encoder": source.hidden_states, "decoder": decoder_states}
        return Reconstruction(source.content, quantized, speaker, other_speaker, speech, states)

    def forward(self, params: PyTree, batch: SpeakerCrops, fake: Reconstruction) -> Forward:
        outputs = {"content": fake.content, "codes": fake.quantized.codes}
        outputs |= {"speaker": fake.speaker, "fake": fake.speech}
        return Forward(outputs, fake.hidden_states, self.codec.with_params(params["cyclecodec"]))

    def generator_terms(
        self, params: PyTree, batch: SpeakerCrops, fake: Reconstruction, key: PRNGKeyArray
    ) -> dict[str, Term]:
        codes, size = fake.quantized.codes, self.codec.config.codes
        terms = self.gan_losses.generator_terms(params["discriminators"], batch.speech, fake.speech)
        terms |= {
            "vq": losses.vq_loss(fake.content, fake.quantized.chosen),
            "consistency": losses.segment_consistency(fake.speaker, fake.other_speaker),
            "contrast": losses.speaker_contrast(fake.speaker, batch.speakers),
            "codes_in_use": Term(jnp.mean(code_shares(codes, size) > 0), jnp.ones(())),
            "code_perplexity": losses.code_perplexity(codes, size),
        }
        return terms | (self.cycle_terms(params, batch, fake, key) if self.cycle else {})

    def cycle_terms(
        self, params: PyTree, batch: SpeakerCrops, source: Reconstruction, key: PRNGKeyArray
    ) -> dict[str, Term]:
        """Converts each row to another row's speaker and back, and returns the three cycle terms.

        The encoder is frozen, but gradients pass through it to the decoder.
        """
        codec = self.codec.with_params(params["cyclecodec"])
        partners, differ = losses.swap_partners(batch.speakers, key)
        vectors, target = source.quantized.vectors, source.speaker[partners]
        swapped = codec.analyse(codec.decode(vectors, target))
        swapped_vectors = codec.quantizer(swapped.content).vectors
        cycled = codec.decode(swapped_vectors, source.speaker)
        return {
            "content_swap": losses.content_swap_loss(swapped_vectors, vectors, differ),
            "speaker_swap": losses.speaker_swap_loss(codec.speaker(swapped), target, differ),
            "cycle_mel": losses.cycle_mel_loss(loss_mel(cycled), loss_mel(batch.speech), differ),
        }

    def discriminator_terms(
        self, params: PyTree, batch: SpeakerCrops, fake: Reconstruction
    ) -> dict[str, Term]:
        weights = params["discriminators"]
        return self.gan_losses.discriminator_terms(weights, batch.speech, fake.speech)

    def upkeep(self, params: PyTree, fake: Reconstruction, key: PRNGKeyArray) -> dict[str, Array]:
        changes, quantizer = refreshed_singular_vectors(params), params["cyclecodec"]["quantizer"]
        if self.cycle:
            return changes
        restarted = restart_dead_codes(quantizer, fake.content, fake.quantized.codes, key)
        return changes | {f"cyclecodec/quantizer/{name}": x for name, x in restarted.items()}
