"""Reads the `config.json` of VibeVoice, Qwen2 and Llama checkpoints."""

from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal

from unistream_jax import schema
from unistream_jax.errors import UserError
from unistream_jax.folders import Header
from unistream_jax.layers.language_model import LanguageModelConfig
from unistream_jax.layers.transformer import RopeScaling, TransformerConfig
from unistream_jax.speech.vibevoice import VibeVoiceConfig, WaveformNetwork
from unistream_jax.unistream.layouts import SpecialTokens, StockLayout
from unistream_jax.unistream.model import HeadConfig, Sampling, UniStreamConfig
from unistream_jax.weights.foreign_tensors import Naming
from unistream_jax.weights.model_folder import ModelConfig

STOCK_SAMPLING = Sampling(steps=10, text_guidance=1.3, voice_guidance=1.3)
# The markers that a checkpoint's config may name, by its key.
TTS_MARKERS = {
    "audio_bos_token_id": "speech_start",
    "audio_eos_token_id": "speech_end",
    "audio_token_id": "frame",
    "eos_token_id": "eos",
}
ASR_MARKERS = {"audio_bos_token_id": "listen_start", "audio_eos_token_id": "listen_end"}

# In these sections a `Literal` is a setting for which no other value is implemented.


@dataclass(frozen=True)
class _Text:
    model_type: Literal["qwen2", "llama"]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    quantization_config: None = None


@dataclass(frozen=True)
class _Rope:
    rope_theta: float
    rope_type: Literal["default", "llama3"] = "default"
    type: Literal["default", "llama3"] = "default"


@dataclass(frozen=True)
class _Network:
    num_filters: int = 32
    downsampling_ratios: tuple[int, ...] = WaveformNetwork().strides
    depths: tuple[int, ...] = WaveformNetwork().depths
    kernel_size: int = 7
    ffn_expansion: int = 4
    rms_norm_eps: float = 1e-5
    vae_std: float = 0.625
    hidden_act: Literal["gelu"] = "gelu"


@dataclass(frozen=True)
class _OriginalNetwork:
    encoder_n_filters: int = 32
    encoder_ratios: tuple[int, ...] = WaveformNetwork().strides[::-1]
    encoder_depths: str = "3-3-3-3-3-3-8"
    layernorm_eps: float = 1e-5
    fix_std: float = 0.5
    causal: Literal[True] = True
    pad_mode: Literal["constant"] = "constant"
    layernorm: Literal["RMSNorm"] = "RMSNorm"


@dataclass(frozen=True)
class _Head:
    num_hidden_layers: int = 4
    intermediate_size: int = 4608
    head_layers: int | None = None
    num_head_layers: int | None = None
    head_ffn_ratio: float | None = None
    rms_norm_eps: float = 1e-5
    hidden_act: Literal["silu"] = "silu"
    diffusion_max_period: Literal[10_000] = 10_000
    prediction_type: Literal["v_prediction"] = "v_prediction"
    ddpm_beta_schedule: Literal["cosine", "squaredcos_cap_v2"] = "cosine"
    ddpm_num_steps: Literal[1000] = 1000


@dataclass(frozen=True)
class _Top:
    model_type: Literal["vibevoice", "vibepod", "vibevoice_asr", "qwen2", "llama"]
    architectures: list[str] | None = None
    tie_word_embeddings: bool | None = None
    unistream: dict[str, Any] = field(default_factory=dict)  # Left by this project's export.


@dataclass(frozen=True)
class _Reader:
    fields: Header
    origin: str

    def section[T](self, kind: type[T], key: str | None = None) -> T:
        values = self.fields if key is None else self.fields.get(key) or {}
        origin = f"{self.origin}: {key}" if key else self.origin
        return schema.parse(kind, values, origin, ignore_unknown=True)

    def language_model(self, key: str | None) -> LanguageModelConfig:
        text = self.section(_Text, key)
        settings = {"rope_theta": text.rope_theta} | (
            text.rope_parameters or text.rope_scaling or {}
        )
        rope = _Reader(settings, self.origin)
        kinds = rope.section(_Rope)
        backbone = TransformerConfig(
            text.num_hidden_layers,
            text.hidden_size,
            text.num_attention_heads,
            text.num_key_value_heads or text.num_attention_heads,
            text.intermediate_size,
            rope_base=kinds.rope_theta,
            norm_eps=text.rms_norm_eps,
            rope_scaling=rope.section(RopeScaling) if "llama3" in astuple(kinds) else None,
            qkv_bias=text.model_type == "qwen2",
        )
        if text.head_dim not in (None, backbone.head_dim):
            raise UserError(f"{self.origin}: head_dim must be hidden_size / num_attention_heads")
        tied = text.tie_word_embeddings or bool(self.section(_Top).tie_word_embeddings)
        return LanguageModelConfig(backbone, vocabulary=text.vocab_size, tied_text_head=tied)

    def network(self, key: str, naming: Naming) -> tuple[WaveformNetwork, float]:
        """An encoder's shape, and its latent noise."""
        if naming != "original":
            new = self.section(_Network, key)
            return WaveformNetwork(*astuple(new)[:6]), new.vae_std
        old = self.section(_OriginalNetwork, key)
        depths = schema.parse(tuple[int, ...], old.encoder_depths.split("-"), self.origin)
        strides = old.encoder_ratios[::-1]
        network = WaveformNetwork(
            old.encoder_n_filters, strides, depths, norm_eps=old.layernorm_eps
        )
        return network, old.fix_std / 0.8

    def head(self, width: int) -> HeadConfig:
        key = "diffusion_head_config"
        head = self.section(_Head, key if key in self.fields else None)
        if head.rms_norm_eps != 1e-5:
            raise UserError(f"{self.origin}: the diffusion head's rms_norm_eps must be 1e-5")
        hidden = int(head.head_ffn_ratio * width) if head.head_ffn_ratio else head.intermediate_size
        layers = head.head_layers or head.num_head_layers or head.num_hidden_layers
        return HeadConfig(width, hidden, layers)

    def special_tokens(
        self, keys: dict[str, str], vocabulary: int, text_tokens: int
    ) -> SpecialTokens:
        given = {
            name: schema.parse(int, self.fields[key], f"{self.origin}: {key}")
            for key, name in keys.items()
            if self.fields.get(key) is not None
        }
        special_tokens = replace(SpecialTokens.for_table(vocabulary, text_tokens), **given)
        if len(set(astuple(special_tokens))) < len(astuple(special_tokens)):
            special_tokens = replace(
                SpecialTokens.after(max(text_tokens, max(given.values()) + 1)), **given
            )
        return special_tokens


_SECTIONS: dict[Naming, tuple[str, str, str]] = {
    "original": ("decoder_config", "acoustic_tokenizer_config", "semantic_tokenizer_config"),
    "transformers_tts": ("text_config", "audio_config", "semantic_model_config"),
    "transformers_asr": (
        "text_config",
        "acoustic_tokenizer_encoder_config",
        "semantic_tokenizer_encoder_config",
    ),
}


def naming_of(fields: Header, origin: str) -> Naming:
    kind = _Reader(fields, origin).section(_Top).model_type
    if kind in ("qwen2", "llama"):
        return "text"
    if "decoder_config" in fields:
        return "original"
    return "transformers_asr" if kind == "vibevoice_asr" else "transformers_tts"


def read_config(fields: Header, origin: str, text_tokens: int) -> ModelConfig:
    """`text_tokens` is the size of the checkpoint's tokenizer."""
    reader, naming = _Reader(fields, origin), naming_of(fields, origin)
    if naming == "text":
        return ModelConfig(language_model=reader.language_model(None))
    top, (text_key, acoustic_key, semantic_key) = reader.section(_Top), _SECTIONS[naming]
    speaks = "asr" not in " ".join([top.model_type, *(top.architectures or ())]).lower()
    acoustic, noise = reader.network(acoustic_key, naming)
    semantic, _ = reader.network(semantic_key, naming)
    text = reader.language_model(text_key)
    keys = {} if naming == "original" else TTS_MARKERS if speaks else ASR_MARKERS
    network = UniStreamConfig(
        text.backbone,
        reader.head(text.backbone.width) if speaks else None,
        reader.special_tokens(keys, text.vocabulary, text_tokens),
        vocabulary=text.vocabulary,
        tied_text_head=text.tied_text_head,
    )
    tokenizer = VibeVoiceConfig("vibevoice", acoustic, semantic, speaks, noise)
    if top.unistream:
        own = dict(top.unistream)
        special_tokens = schema.parse(SpecialTokens, own.pop("markers", {}), origin)
        trained = schema.parse(ModelConfig, own, origin)
        return replace(
            trained,
            speech_tokenizer=tokenizer,
            unistream=replace(network, special_tokens=special_tokens),
        )
    last_needed = max(getattr(network.special_tokens, name) for name in TTS_MARKERS.values())
    stock = StockLayout() if speaks and last_needed < network.vocabulary else None
    return ModelConfig(tokenizer, network, tts=stock, sampling=STOCK_SAMPLING)
