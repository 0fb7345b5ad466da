"""The codec: encoder, quantizer, speaker aggregator and decoder."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import HOP, MEL_BINS
from unistream_jax.cyclecodec.networks import MelNetworks, WaveformNetworks
from unistream_jax.layers.aggregator import Aggregator, AggregatorConfig
from unistream_jax.layers.causal_conv import Present
from unistream_jax.layers.network import Network
from unistream_jax.layers.quantizers import VectorQuantizer
from unistream_jax.losses.gan import Speech
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range


@register_part("cyclecodec/model")
@dataclass(frozen=True)
class CodecConfig:
    """The defaults are the paper's."""

    networks: WaveformNetworks | MelNetworks = WaveformNetworks()
    codes: int = 256
    code_width: int = 512
    aggregator: AggregatorConfig = AggregatorConfig()
    crop_frames: int = 50  # Training sees crops this long; a speaker vector is a mean over such.

    def __post_init__(self) -> None:
        require_positive(self, "code_width")
        require_range(self, 2, 1 << 16, "codes")
        require_range(self, 8, 1024, "crop_frames")

    @property
    def on_mel(self) -> bool:
        return isinstance(self.networks, MelNetworks)

    @property
    def frame_values(self) -> int:
        return MEL_BINS if self.on_mel else HOP

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return CycleCodec(self).init(key, jnp.zeros((1, 1, self.frame_values)))["params"]


class Analysis(NamedTuple):
    content: Float[Array, "batch frames code"]  # Before quantization.
    tapped: Float[Array, "batch frames tapped"]  # For the aggregator.
    present: Bool[Array, "batch frames"]


class CycleCodec(Network):
    """Use it bound, as in `CycleCodec(config).with_params(params).analyse(speech)`."""

    config: CodecConfig
    dtype: Any = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.encoder = config.networks.encoder(config.code_width)
        self.quantizer = VectorQuantizer(config.codes, config.code_width)
        self.aggregator = Aggregator(config.aggregator)
        self.decoder = config.networks.decoder()

    def __call__(self, speech: Speech) -> Speech:
        analysis = self.analyse(speech)
        return self.decode(self.quantizer(analysis.content).vectors, self.speaker(analysis))

    def analyse(self, speech: Speech) -> Analysis:
        """A frame of zeros counts as absent, so padding changes no other frame's result."""
        present = jnp.any(speech != 0, axis=-1)
        content, tapped = self.encoder(speech.astype(self.dtype), present)
        return Analysis(content.astype(jnp.float32), tapped, present)

    def speaker(self, analysis: Analysis) -> Float[Array, "batch speaker"]:
        return self.aggregator(analysis.tapped, analysis.present)

    def decode(
        self,
        vectors: Float[Array, "batch frames code"],
        speaker: Float[Array, "batch speaker"],
        present: Present = None,
    ) -> Speech:
        return self.decoder(vectors.astype(self.dtype), speaker, present)
