"""Writes a model folder as a checkpoint that transformers loads."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from flax.traverse_util import flatten_dict

from unistream_jax.errors import UserError
from unistream_jax.folders import Header, new_folder
from unistream_jax.layers.language_model import LanguageModelConfig
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.speech.vibevoice import VibeVoiceConfig, WaveformNetwork
from unistream_jax.weights.foreign_config import ASR_MARKERS, TTS_MARKERS
from unistream_jax.weights.foreign_tensors import Naming, foreign_name, links
from unistream_jax.weights.importing import UNSCALED
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder
from unistream_jax.weights.tensor_files import LazyTensor, write_tensors

_POSITIONS = 65_536


def export_to_transformers(model: ModelFolder, folder: Path, name: str = "this model") -> None:
    """Every tensor keeps its type and its bits."""
    source = json.loads(model.companions.get("config.json", b"{}"))
    naming, config = _describe(model.config, source, name)
    params, tensors = flatten_dict(model.params, sep="/"), dict[str, LazyTensor]()
    for ours, link in links(model.config, naming).items():
        if not (naming == "transformers_asr" and ours in UNSCALED):
            tensors |= link.exported(params[ours])
    if naming == "transformers_asr":  # transformers never ties this model's head.
        tensors.setdefault("lm_head.weight", tensors[foreign_name("embedding", naming)])
    # A fine-tune is fp32, beside a speech tokenizer that may be bf16.
    types = Counter(tensor.dtype.name for key, tensor in tensors.items() if ".self_attn." in key)
    config["dtype"] = types.most_common(1)[0][0]
    config.pop("torch_dtype", None)
    files = {"tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n'}
    if naming == "transformers_tts":  # Its own default is no guidance.
        sampling = model.config.sampling
        generation = {key: config[key] for key in ("eos_token_id", "pad_token_id")}
        generation |= {
            "guidance_scale": sampling.text_guidance,
            "num_diffusion_steps": sampling.steps,
        }
        files["generation_config.json"] = json.dumps(generation).encode() + b"\n"
    files |= model.companions | {"config.json": json.dumps(config, indent=2).encode() + b"\n"}
    with new_folder(folder) as scratch:
        write_tensors(scratch, tensors)
        model.text.save(scratch / "tokenizer.json")
        for file, content in files.items():
            (scratch / file).write_bytes(content)


def _describe(config: ModelConfig, source: Header, name: str) -> tuple[Naming, Header]:
    if config.language_model:
        kind = "Qwen2" if config.language_model.backbone.qkv_bias else "Llama"
        return "text", _text(config.language_model, source) | {
            "architectures": [f"{kind}ForCausalLM"]
        }
    tokenizer, network = config.speech_tokenizer, config.unistream
    if not isinstance(tokenizer, VibeVoiceConfig) or network is None:
        raise UserError(f"{name}: transformers can hold only a model with the vibevoice tokenizer")
    head = network.head
    if head and (head.prediction, head.width) != ("velocity", network.backbone.width):
        raise UserError(f"{name}: transformers' head predicts velocity, at the backbone's width")
    if head and not tokenizer.decoder:
        raise UserError(f"{name}: transformers' TTS model needs a decoder, which this one lacks")
    encoder = "vibevoice_acoustic_tokenizer_encoder"
    acoustic = _network(tokenizer.acoustic, ACOUSTIC_DIM) | {"vae_std": tokenizer.latent_noise}
    semantic = _network(tokenizer.semantic, SEMANTIC_DIM) | {"model_type": encoder}
    marker_keys = TTS_MARKERS if head else ASR_MARKERS
    own = {key: asdict(config)[key] for key in ("asr", "tts", "sampling")}
    shared = {
        key: getattr(network.special_tokens, marker) for key, marker in marker_keys.items()
    } | {
        "text_config": _text(network, source.get("text_config") or {}),
        "tie_word_embeddings": network.tied_text_head,
        "unistream": own | {"markers": asdict(network.special_tokens)},
    }
    if head is None:
        return "transformers_asr", source | shared | {
            "model_type": "vibevoice_asr",
            "architectures": ["VibeVoiceAsrForConditionalGeneration"],
            "acoustic_tokenizer_encoder_config": acoustic | {"model_type": encoder},
            "semantic_tokenizer_encoder_config": semantic,
        }
    return "transformers_tts", shared | {
        "model_type": "vibevoice",
        "architectures": ["VibeVoiceForConditionalGeneration"],
        "pad_token_id": network.special_tokens.eos,
        "audio_config": acoustic | {"model_type": "vibevoice_acoustic_tokenizer"},
        "semantic_model_config": semantic,
        "diffusion_head_config": {
            "hidden_size": head.width,
            "latent_size": ACOUSTIC_DIM,
            "num_hidden_layers": head.layers,
            "intermediate_size": head.hidden,
        },
    }


def _text(config: LanguageModelConfig, source: Header) -> Header:
    """Of `source`, the imported config, it keeps the settings that this project has no use for."""
    backbone = config.backbone
    rope: Header = {"rope_type": "default", "rope_theta": backbone.rope_base}
    if backbone.rope_scaling:
        rope |= {"rope_type": "llama3"} | asdict(backbone.rope_scaling)
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings")
    return {
        "model_type": "qwen2" if backbone.qkv_bias else "llama",
        "vocab_size": config.vocabulary,
        "hidden_size": backbone.width,
        "intermediate_size": backbone.hidden,
        "num_hidden_layers": backbone.layers,
        "num_attention_heads": backbone.heads,
        "num_key_value_heads": backbone.kv_heads,
        "rms_norm_eps": backbone.norm_eps,
        "rope_parameters": rope,
        "rope_theta": backbone.rope_base,
        "tie_word_embeddings": config.tied_text_head,
        "max_position_embeddings": _POSITIONS,
    } | {key: source[key] for key in kept if key in source}


def _network(network: WaveformNetwork, features: int) -> Header:
    return {
        "hidden_size": features,
        "num_filters": network.filters,
        "downsampling_ratios": network.strides,
        "depths": network.depths,
        "kernel_size": network.taps,
        "ffn_expansion": network.expansion,
        "rms_norm_eps": network.norm_eps,
    }
