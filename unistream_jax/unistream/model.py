"""The Uni-Stream network: a transformer with a text head and a diffusion head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Num, PRNGKeyArray, PyTree

from unistream_jax.layers.dense import Linear, SwiGLU
from unistream_jax.layers.language_model import LanguageModel, LanguageModelConfig
from unistream_jax.layers.network import Network
from unistream_jax.layers.norm import RMSNorm, rms_normalize
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.unistream.layouts import Kind, SpecialTokens

Prediction = Literal["velocity", "clean"]


@dataclass(frozen=True)
class HeadConfig:
    """The diffusion head's architecture.

    Attributes:
        width: The size of its residual stream.
        hidden: The inner size of each feed-forward layer (`mlp_dim`).
        layers: The number of layers.
        prediction: What it predicts. Small heads learn faster from `clean` latents.
    """

    width: int
    hidden: int
    layers: int = 4
    prediction: Prediction = "velocity"

    def __post_init__(self) -> None:
        require_positive(self, "width", "hidden", "layers")


@register_part("unistream/model")
@dataclass(frozen=True)
class UniStreamConfig(LanguageModelConfig):
    """The Uni-Stream network's architecture: a language model's, with a diffusion head.

    Attributes:
        head: The diffusion head. An imported ASR model has none.
        special_tokens: The ids of the tokens that the layouts use.
    """

    head: HeadConfig | None
    special_tokens: SpecialTokens = SpecialTokens()

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return UniStream(self).init_params(key)

    def fits_tokenizer(self, size: int) -> bool:
        tokens = self.special_tokens
        own_table = tokens == SpecialTokens.after(tokens.eos)
        return size == tokens.eos if own_table else super().fits_tokenizer(size)

    def with_rows_for_special_tokens(self) -> Self:
        """Returns this architecture with a token table that holds every special token."""
        if self.special_tokens.last < self.vocabulary:
            return self
        return replace(self, vocabulary=-(-(self.special_tokens.last + 1) // 32) * 32)

    def for_text_tokens(self, count: int) -> Self:
        """Returns this architecture with a token table that fits a newly trained tokenizer."""
        sized = replace(self, special_tokens=SpecialTokens.after(count), vocabulary=count)
        return sized.with_rows_for_special_tokens()


@register_part("unistream/sampling")
@dataclass(frozen=True)
class Sampling:
    """How TTS samples a frame. The defaults are the paper's, and each model stores its own.

    Attributes:
        steps: The number of solver steps for each frame.
        text_guidance: The classifier-free guidance scale of the text.
        voice_guidance: The classifier-free guidance scale of the voice prompt.
        temperature: The scale of the starting noise.
    """

    steps: int = 10
    text_guidance: float = 3.0
    voice_guidance: float = 4.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        require_range(self, 1, 999, "steps")
        require_range(self, 0, 100, "text_guidance", "voice_guidance", "temperature")

    @property
    def branch_weights(self) -> tuple[float, float, float]:
        """The weights of the branches (voice and text, text alone, neither), which sum to 1."""
        text, voice = self.text_guidance, self.voice_guidance
        return voice, text - voice, 1 - text


_EPS = 1e-5
_TIME_FREQUENCIES = 128

Modulations = list[Float[Array, "*batch values"]]


class DiffusionHead(Network):
    """An MLP that denoises one latent, conditioned on a hidden state through adaLN modulations.

    The modulations do not depend on the latent, so a sampler computes all steps' at once.
    """

    config: HeadConfig

    def setup(self) -> None:
        width, layers = self.config.width, range(self.config.layers)
        self.noisy_proj = Linear(width)
        self.cond_proj = Linear(width)
        self.time_fc1 = Linear(width)
        self.time_fc2 = Linear(width)
        self.modulation = [Linear(3 * width, zero=True) for _ in layers]
        self.norm = [RMSNorm(_EPS) for _ in layers]
        self.ffn = [SwiGLU(self.config.hidden) for _ in layers]
        self.final_modulation = Linear(2 * width, zero=True)
        self.final_proj = Linear(ACOUSTIC_DIM, zero=True)

    def embed_time(
        self, times: Num[Array, "*batch"], dtype: DTypeLike, fastest: float = 1.0
    ) -> Float[Array, "*batch width"]:
        """Embeds the times, without features that turn by more than `fastest` radians a step."""
        frequencies = 10_000.0 ** (-jnp.arange(_TIME_FREQUENCIES) / _TIME_FREQUENCIES)
        angles, kept = times[..., None] * frequencies, frequencies <= fastest
        features = jnp.concatenate([jnp.cos(angles) * kept, jnp.sin(angles) * kept], axis=-1)
        return self.time_fc2(nn.silu(self.time_fc1(features.astype(dtype))))

    def modulations(
        self, hidden: Float[Array, "*#batch width"], times: Num[Array, "*#batch"]
    ) -> Modulations:
        """Returns each layer's modulation for these states and noise levels."""
        return self.modulate(hidden, self.embed_time(times, hidden.dtype))

    def modulate(
        self, hidden: Float[Array, "*#batch width"], time: Float[Array, "*#batch width"]
    ) -> Modulations:
        """Returns each layer's modulation, from times that are already embedded."""
        condition = nn.silu(self.cond_proj(hidden) + time)
        return [linear(condition) for linear in (*self.modulation, self.final_modulation)]

    def denoise(
        self, noisy: Float[Array, "*#batch latent"], modulations: Modulations
    ) -> Float[Array, "*batch latent"]:
        """Returns the prediction. When recording, it keeps the layers' outputs in `states`."""
        x, outputs = self.noisy_proj(noisy.astype(modulations[0].dtype)), []
        for norm, ffn, modulation in zip(self.norm, self.ffn, modulations[:-1], strict=True):
            shift, scale, gate = jnp.split(modulation, 3, axis=-1)
            x = x + gate * ffn(norm(x) * (1 + scale) + shift)
            outputs.append(x)
        if self.is_mutable_collection("states") and not self.is_initializing():
            self.put_variable("states", "all", outputs)
        shift, scale = jnp.split(modulations[-1], 2, axis=-1)
        return self.final_proj(rms_normalize(x, _EPS) * (1 + scale) + shift)

    def __call__(
        self,
        noisy: Float[Array, "*batch latent"],
        hidden: Float[Array, "*#batch width"],
        times: Int[Array, "*batch"],
    ) -> Float[Array, "*batch latent"]:
        return self.denoise(noisy, self.modulations(hidden, times))


# These parameters are set from the data before the first stage, and never trained.
LATENT_STATISTICS = ("latent_scale", "latent_bias")


class Connector(nn.Module):
    """Projects a speech feature to the transformer's width."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch width"]:
        x = RMSNorm(1e-6, name="norm")(Linear(self.width, bias=True, name="fc1")(x))
        return Linear(self.width, bias=True, name="fc2")(x)


class UniStream(LanguageModel):
    """A language model that also reads speech frames, and samples them with its diffusion head."""

    config: UniStreamConfig

    def setup(self) -> None:
        super().setup()
        self.latent_scale = self.param("latent_scale", nn.initializers.ones, ())
        self.latent_bias = self.param("latent_bias", nn.initializers.zeros, ())
        self.acoustic_connector = Connector(self.config.backbone.width)
        self.semantic_connector = Connector(self.config.backbone.width)
        if self.config.head:
            self.diffusion_head = DiffusionHead(self.config.head)

    def touch_everything(self) -> None:
        super().touch_everything()
        zeros = jnp.zeros((1, 1), jnp.int32)
        acoustic, semantic = jnp.zeros((1, 1, ACOUSTIC_DIM)), jnp.zeros((1, 1, SEMANTIC_DIM))
        x = self.embed(zeros, zeros, acoustic, semantic)
        if self.config.head:
            self.diffusion_head(acoustic, x, zeros)

    def scale_latents(self, latents: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Maps latents from the speech tokenizer's scale to this model's."""
        return (latents + self.latent_bias) * self.latent_scale

    def unscale_latents(self, scaled: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Maps latents back to the speech tokenizer's scale."""
        return scaled / self.latent_scale - self.latent_bias

    def embed(
        self,
        tokens: Int[Array, "*batch"],
        kinds: Int[Array, "*batch"],
        acoustic: Float[Array, "*batch acoustic"],
        semantic: Float[Array, "*batch semantic"],
    ) -> Float[Array, "*batch width"]:
        """Embeds each position's token or frame. `acoustic` is on the speech tokenizer's scale."""
        acoustic = self.acoustic_connector(self.scale_latents(acoustic).astype(self.dtype))
        semantic = self.semantic_connector(semantic.astype(self.dtype))
        frames = acoustic + jnp.where(kinds[..., None] == Kind.SPEECH, semantic, 0)
        return jnp.where(kinds[..., None] == Kind.TOKEN, self.embed_tokens(tokens), frames)

    def stop_logits(
        self, hidden: Float[Array, "*batch width"], other_ends: Sequence[int] = ()
    ) -> Float[Array, "*batch 2"]:
        """Returns the logits of (continue, end). Any of `other_ends` also counts as the end."""
        special_tokens = self.config.special_tokens
        rows = jnp.array([special_tokens.frame, special_tokens.speech_end, *other_ends])
        logits = self.text_head.logits(hidden, rows)
        return jnp.stack([logits[..., 0], logits[..., 1:].max(axis=-1)], axis=-1)
