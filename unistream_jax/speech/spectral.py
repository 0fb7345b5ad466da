"""The `spectral` speech tokenizer: a causal VAE and a semantic encoder over log-mel frames."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio import mel, phase
from unistream_jax.audio.mel import MEL_BINS, MELS_PER_FRAME, TYPICAL_LOG_MEL
from unistream_jax.layers.causal_conv import STREAM, ConvBlock, StridedConv, WithPast
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.norm import RMSNorm, rms_normalize
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range
from unistream_jax.speech.tokenizer import (
    ACOUSTIC_DIM,
    SEMANTIC_DIM,
    Decoded,
    Latents,
    SpeechTokenizer,
)
from unistream_jax.speech.vocoder import Vocoder, VocoderConfig

LogMel = Float[Array, "batch mels bins"]
_FRAME_VALUES = MELS_PER_FRAME * MEL_BINS


@register_part("spectral")
@dataclass(frozen=True)
class SpectralConfig:
    """A small speech tokenizer over log-mel frames, which trains from scratch in minutes.

    Attributes:
        vae_width: The width of the VAE's encoder and decoder.
        encoder_blocks: The VAE encoder's convolution blocks. With none, it is a linear map.
        decoder_blocks: The VAE decoder's convolution blocks. With none, it is a linear map.
        latent_noise: The scale of the noise that training adds to the acoustic latents.
        fine_width: The width of the semantic encoder's first part, at 37.5 frames/s.
        fine_blocks: The convolution blocks in that part.
        coarse_width: The width of its second part, at 7.5 frames/s.
        coarse_blocks: The convolution blocks in that part.
        phase_rounds: The iterations of phase reconstruction, where there is no vocoder.
    """

    on_mel: ClassVar[bool] = True  # It decodes to log-mel frames, which a vocoder can play.
    kind: Literal["spectral"] = "spectral"
    vae_width: int = 256
    encoder_blocks: int = 1
    decoder_blocks: int = 3
    latent_noise: float = 0.3
    fine_width: int = 96
    fine_blocks: int = 2
    coarse_width: int = 192
    coarse_blocks: int = 2
    phase_rounds: int = phase.ROUNDS

    def __post_init__(self) -> None:
        require_positive(self, "vae_width", "fine_width", "coarse_width", "phase_rounds")
        require_range(self, 0, 100, "encoder_blocks", "decoder_blocks", "latent_noise")
        require_range(self, 0, 100, "fine_blocks", "coarse_blocks")

    def module(self) -> "SpectralTokenizer":
        return SpectralTokenizer(self)

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        log_mel = np.zeros((1, MELS_PER_FRAME, MEL_BINS), np.float32)
        return self.module().init(key, log_mel)["params"]


class _CorrectedLinearMap(nn.Module):
    """A linear map, plus a causal network that starts at zero and learns what the map misses."""

    features: int
    width: int
    blocks: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch frames inputs"]) -> Float[Array, "batch frames out"]:
        y = Linear(self.features, bias=True, name="principal")(x)
        if not self.blocks:
            return y
        hidden = Linear(self.width, bias=True, name="stem")(x)
        for _ in range(self.blocks):
            hidden = ConvBlock(taps=2)(hidden)
        return y + Linear(self.features, zero=True, name="correction")(hidden)


class _SemanticEncoder(nn.Module):
    config: SpectralConfig

    @nn.compact
    def __call__(self, log_mel: LogMel) -> Float[Array, "batch frames semantic"]:
        config = self.config
        # The spectrum's shape is separated from its level, so that gain moves only one direction.
        level = log_mel.mean(axis=-1, keepdims=True)
        x = 2 * (log_mel - level) + 0.5 * (level - TYPICAL_LOG_MEL)
        x = StridedConv(config.fine_width, stride=2)(x)
        for _ in range(config.fine_blocks):
            x = ConvBlock(taps=5)(x)
        x = StridedConv(config.coarse_width, MELS_PER_FRAME // 2)(nn.relu(RMSNorm(1e-5)(x)))
        for _ in range(config.coarse_blocks):
            x = ConvBlock(taps=4)(x)
        return rms_normalize(Linear(SEMANTIC_DIM, bias=True, name="head")(x), 1e-5)


class SpectralTokenizer(SpeechTokenizer):
    """The network that `SpectralConfig` describes.

    With `vocoder_config`, the parameters under `vocoder` replace phase reconstruction.
    """

    config: SpectralConfig
    vocoder_config: VocoderConfig | None = None

    def setup(self) -> None:
        config = self.config
        self.samples = WithPast(mel.HISTORY)
        self.encoder = _CorrectedLinearMap(ACOUSTIC_DIM, config.vae_width, config.encoder_blocks)
        self.decoder = _CorrectedLinearMap(_FRAME_VALUES, config.vae_width, config.decoder_blocks)
        self.semantic = _SemanticEncoder(config)
        if self.vocoder_config:
            self.vocoder = Vocoder(self.vocoder_config)

    @property
    def delay(self) -> int:
        # The vocoder takes each of these causal frames for a centred one, which lies a hop later.
        return mel.HOP if self.vocoder_config else phase.DELAY

    def __call__(self, log_mel: LogMel) -> tuple[LogMel, Latents]:
        """Touches every parameter."""
        latents = self.encode_mel(log_mel)
        return self.decode_mel(latents.acoustic), latents

    def acoustic_mean(self, log_mel: LogMel) -> Float[Array, "batch frames acoustic"]:
        return self.encoder(log_mel.reshape(len(log_mel), -1, _FRAME_VALUES) - TYPICAL_LOG_MEL)

    def semantic_features(self, log_mel: LogMel) -> Float[Array, "batch frames semantic"]:
        return self.semantic(log_mel)

    def encode_mel(self, log_mel: LogMel) -> Latents:
        return Latents(self.acoustic_mean(log_mel), self.semantic(log_mel))

    def decode_mel(self, acoustic: Float[Array, "batch frames acoustic"]) -> LogMel:
        return self.decoder(acoustic).reshape(len(acoustic), -1, MEL_BINS) + TYPICAL_LOG_MEL

    def encode(self, samples: Float[Array, "batch samples"]) -> Latents:
        return self.encode_mel(self._log_mel(samples))

    def acoustic(self, samples: Float[Array, "batch samples"]) -> Float[Array, "batch frames _"]:
        return self.acoustic_mean(self._log_mel(samples))

    def _log_mel(self, samples: Float[Array, "batch samples"]) -> LogMel:
        return mel.compress(mel.mel_magnitudes(self.samples(samples)))

    def decode(self, acoustic: Float[Array, "batch frames acoustic"]) -> Decoded:
        log_mel = nn.relu(self.decode_mel(acoustic))
        if self.vocoder_config:
            self.put_variable(STREAM, "last_mel", log_mel[:, -1:])
            return Decoded(self.vocoder(log_mel), self.semantic(log_mel))
        state = self.get_variable(STREAM, "phase", phase.silent_state(len(acoustic)))
        state, audio = phase.reconstruct(state, log_mel, self.config.phase_rounds)
        self.put_variable(STREAM, "phase", state)
        return Decoded(audio, self.semantic(log_mel))

    def remainder(self) -> Float[Array, "batch delay"]:
        if self.vocoder_config:
            return self.vocoder(self.get_variable(STREAM, "last_mel"))
        return phase.remainder(self.get_variable(STREAM, "phase"))


def principal_components(log_mel: Float[np.ndarray, "*batch mels bins"]) -> PyTree:
    """Returns starting weights for the VAE's linear maps, which alone keep speech intelligible."""
    frames = log_mel.reshape(-1, _FRAME_VALUES).astype(np.float64) - TYPICAL_LOG_MEL
    mean = frames.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(frames, rowvar=False))
    variances, axes = variances[-ACOUSTIC_DIM:], axes[:, -ACOUSTIC_DIM:]
    # Half-way to white: loudness no longer swamps the detail that tells sounds apart.
    spread = np.maximum(variances, 1e-3) ** 0.25
    gains = 1 / (spread * np.sqrt(np.mean(spread**2)))
    maps = {"encoder": (axes * gains, -mean @ (axes * gains)), "decoder": ((axes / gains).T, mean)}
    return {
        name: {"principal": {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}}
        for name, (kernel, bias) in maps.items()
    }
