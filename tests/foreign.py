"""Toy checkpoints made by transformers, with every weight random."""

import json
import re

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY = 352
TEXT_MODEL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "tie_word_embeddings": True,
}
ACOUSTIC = {"num_filters": 3, "downsampling_ratios": [8, 20, 20], "depths": [1, 0, 1, 2]}
SEMANTIC = {
    "num_filters": 4,
    "downsampling_ratios": [40, 80],
    "depths": [1, 0, 1],
    "hidden_size": 128,
}


def tokenizer():
    """Like Qwen's, it joins punctuation to a newline that follows."""
    bpe = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=319, initial_alphabet=alphabet, show_progress=False)
    text = " do re mi fa.\n Speaker input:\n the speech voice text output each"
    bpe.train_from_iterator([text], trainer)
    bpe.add_tokens([f"<spare{n}>" for n in range(319 - bpe.get_vocab_size())])
    bpe.add_special_tokens(["<|end|>"])
    return bpe


def randomized(model, seed=0):
    """The usual initialisation zeroes or shrinks whole branches, which would hide errors."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(seed)
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            scales = name.endswith(("weight", "scaling_factor"))
            weight.normal_(1 if scales else 0, 0.2)
    return model


def vibevoice_tts():
    transformers = pytest.importorskip("transformers")
    config = transformers.VibeVoiceConfig(
        text_config=TEXT_MODEL | {"model_type": "qwen2"},
        audio_config=dict(ACOUSTIC),
        semantic_model_config=dict(SEMANTIC),
        diffusion_head_config={"num_hidden_layers": 2, "intermediate_size": 96},
        pad_token_id=320,
        eos_token_id=320,
        audio_bos_token_id=323,
        audio_eos_token_id=324,
        audio_token_id=325,
    )
    model = randomized(transformers.VibeVoiceForConditionalGeneration(config))
    model.model.audio_tower.decoder.head.conv.weight *= 0.05  # Audio within full scale.
    return model


def vibevoice_asr(tts):
    """With the encoders of `tts`, as in the released pair."""
    transformers = pytest.importorskip("transformers")
    config = transformers.VibeVoiceAsrConfig(
        text_config=TEXT_MODEL | {"model_type": "qwen2", "tie_word_embeddings": False},
        acoustic_tokenizer_encoder_config=dict(ACOUSTIC),
        semantic_tokenizer_encoder_config=dict(SEMANTIC),
        audio_bos_token_id=321,
        audio_eos_token_id=322,
        audio_token_id=340,
    )
    model = randomized(transformers.VibeVoiceAsrForConditionalGeneration(config), seed=1)
    model.model.acoustic_tokenizer_encoder.load_state_dict(
        tts.model.audio_tower.encoder.state_dict()
    )
    model.model.semantic_tokenizer_encoder.load_state_dict(
        tts.model.semantic_tokenizer_encoder.state_dict()
    )
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def read_tensors(folder):
    from safetensors.torch import load_file

    return {n: x for path in folder.glob("*.safetensors") for n, x in load_file(path).items()}


def write_tensors(folder, tensors):
    from safetensors.torch import save_file

    for path in folder.glob("model*"):
        path.unlink()
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")


def original_name(name):
    """The authors' name for a tensor of transformers' TTS or ASR model."""
    for old, new in (
        ("audio_tower", "acoustic_tokenizer"),
        ("_tokenizer_encoder", "_tokenizer.encoder"),
        ("multi_modal_projector.acoustic_", "acoustic_connector."),
        ("multi_modal_projector.semantic_", "semantic_connector."),
        ("multi_modal_projector", "acoustic_connector"),
        ("connector.linear_", "connector.fc"),
        ("connector.act", "connector.norm"),
        ("mixer.conv", "mixer.conv.conv.conv"),
        ("coder.head.conv", "coder.head.conv.conv"),
        ("diffusion_head", "prediction_head"),
        ("timestep_proj.fc1", "t_embedder.mlp.0"),
        ("timestep_proj.fc2", "t_embedder.mlp.2"),
        (".linear.weight", ".adaLN_modulation.1.weight"),
        ("final_layer.linear_1", "final_layer.adaLN_modulation.1"),
        ("final_layer.linear_2", "final_layer.linear"),
        ("latent_", "speech_"),
    ):
        name = name.replace(old, new)
    if found := re.fullmatch(r"(.*coder)\.(?:stem|conv_layers\.(\d))\.(stage\.)?(.*)", name):
        network, layer, block, rest = found.groups()
        stage, way = 0 if layer is None else int(layer) + 1, "up" if "decoder" in name else "down"
        middle = f"stages.{stage}" if block else f"{way}sample_layers.{stage}.0"
        return f"{network}.{middle}.{rest}"
    return name


def save_original(folder, tensors, architecture):
    def network(shape):
        return {
            "encoder_n_filters": shape["num_filters"],
            "encoder_ratios": shape["downsampling_ratios"][::-1],
            "encoder_depths": "-".join(map(str, shape["depths"])),
            "fix_std": 0.5,
        }

    text = {name: value for name, value in TEXT_MODEL.items() if name != "rope_parameters"}
    config = {
        "model_type": "vibevoice",
        "architectures": [architecture],
        "decoder_config": text | {"model_type": "qwen2", "rope_theta": 100.0, "rope_scaling": None},
        "acoustic_tokenizer_config": network(ACOUSTIC),
        "semantic_tokenizer_config": network(SEMANTIC),
        "diffusion_head_config": {"head_layers": 2, "head_ffn_ratio": 3.0},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer().save(str(folder / "tokenizer.json"))
    write_tensors(folder, {original_name(name): x for name, x in tensors.items()})
    return folder
