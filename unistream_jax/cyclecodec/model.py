"""The codec: encoder, quantizer, speaker aggregator and decoder."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import HOP, MEL_BINS, Speech
from unistream_jax.cyclecodec.networks import Analysis, MelNetworks, WaveformNetworks
from unistream_jax.layers.aggregator import Aggregator, AggregatorConfig
from unistream_jax.layers.causal_conv import FrameMask
from unistream_jax.layers.network import Network
from unistream_jax.layers.quantizers import VectorQuantizer
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range


@register_part("cyclecodec/model")
@dataclass(frozen=True)
class CodecConfig:
    """The sizes of a codec. The defaults are the paper's.

    Attributes:
        networks: The encoder and the decoder, which work on waveforms or on log-mel frames.
        codes: The size of the codebook. 256 codes at 75 frames a second make 600 bit/s.
        code_width: The size of each code's vector.
        aggregator: The network that pools frames into a speaker vector.
        crop_frames: The length of a training crop. A clip's speaker vector is a mean over such.
    """

    networks: WaveformNetworks | MelNetworks = WaveformNetworks()
    codes: int = 256
    code_width: int = 512
    aggregator: AggregatorConfig = AggregatorConfig()
    crop_frames: int = 50

    def __post_init__(self) -> None:
        require_positive(self, "code_width")
        require_range(self, 2, 1 << 16, "codes")
        require_range(self, 8, 1024, "crop_frames")

    @property
    def on_mel(self) -> bool:
        """Whether it works on log-mel frames."""
        return isinstance(self.networks, MelNetworks)

    @property
    def frame_values(self) -> int:
        """The number of samples or mel bins in a frame."""
        return MEL_BINS if self.on_mel else HOP

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights."""
        return CycleCodec(self).init(key, jnp.zeros((1, 1, self.frame_values)))["params"]


class CycleCodec(Network):
    """The network, which is used bound: `CycleCodec(config).with_params(params).analyse(x)`."""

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
        """Runs the encoder. Frames of zeros are padding, and change no other frame's result."""
        return self.encoder(speech.astype(self.dtype), jnp.any(speech != 0, axis=-1))

    def speaker(self, analysis: Analysis) -> Float[Array, "batch speaker"]:
        """Returns each row's speaker vector."""
        return self.aggregator(analysis.speaker_features, analysis.mask)

    def decode(
        self,
        vectors: Float[Array, "batch frames code"],
        speaker: Float[Array, "batch speaker"],
        mask: FrameMask = None,
    ) -> Speech:
        """Returns the speech for these code vectors, in this speaker's voice."""
        return self.decoder(vectors.astype(self.dtype), speaker, mask)[0]
