"""The same random weights in this project's modules and in transformers'."""

import re

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests import toys
from unistream_jax.layers.attention import packed_visibility
from unistream_jax.models.unistream.config import HeadConfig
from unistream_jax.models.unistream.diffusion_head import DiffusionHead

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
vibevoice = pytest.importorskip("transformers.models.vibevoice.modeling_vibevoice")

PARAMS = toys.random_weights(toys.MODEL.init_params)
RNG = np.random.default_rng(0)


def load(module, params, renames):
    tensors = {}
    for name, value in flatten_dict(params, sep=".").items():
        for pattern, replacement in [*renames.items(), ("(kernel|scale)$", "weight")]:
            name = re.sub(pattern, replacement, name)
        parts = enumerate(value) if "*" in name else [(0, value)]
        tensors |= {name.replace("*", str(i)): torch.tensor(part.T.copy()) for i, part in parts}
    module.load_state_dict(tensors)
    return module.eval().requires_grad_(False)


def test_the_backbone_is_qwen2():
    config = transformers.Qwen2Config(
        vocab_size=1,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    )
    weights = PARAMS["backbone"] | {"embed_tokens": {"weight": np.zeros((32, 1), np.float32)}}
    renames = {r"^layers\.": "layers.*.", r"\.([qkvo]_proj)": r".self_attn.\1"}
    theirs = load(transformers.Qwen2Model(config), weights, renames)
    x, positions = RNG.normal(size=(1, 9, 32)).astype(np.float32), np.arange(9)[None]
    view = packed_visibility(positions, 0 * positions, 0 * positions, 99)
    ours = jax.jit(lambda: toys.MODEL.with_params(PARAMS).backbone(x, view))()
    np.testing.assert_allclose(ours, theirs(inputs_embeds=torch.tensor(x))[0], atol=1e-4)


def test_the_connector_is_vibevoices():
    renames = {"fc": "linear_", "norm": "act"}
    theirs = load(
        vibevoice.VibeVoiceMultiModalProjector(64, 32), PARAMS["acoustic_connector"], renames
    )
    x = RNG.normal(size=(3, 64)).astype(np.float32)
    ours = toys.MODEL.with_params(PARAMS).acoustic_connector(x)
    np.testing.assert_allclose(ours, theirs(torch.tensor(x)), atol=1e-4)


def test_the_diffusion_head_is_vibevoices():
    noisy, hidden = (RNG.normal(size=(3, size)).astype(np.float32) for size in (64, 32))
    times, head = np.array([0, 500, 999]), DiffusionHead(HeadConfig(32, 96, layers=2))
    params = toys.random_weights(lambda key: head.init(key, noisy, hidden, times))
    config = transformers.VibeVoiceConfig().diffusion_head_config
    config.update({"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2})
    renames = {
        "noisy_proj": "noisy_images_proj",
        "time_": "timestep_proj.",
        r"^modulation_(\d)": r"layers.\1.linear",
        r"^(norm|ffn)_(\d)": r"layers.\2.\1",
        "final_modulation": "final_layer.linear_1",
        "final_proj": "final_layer.linear_2",
    }
    theirs = load(vibevoice.VibeVoiceDiffusionHead(config), params["params"], renames)
    wanted = theirs(torch.tensor(noisy), torch.tensor(times).float(), torch.tensor(hidden))
    np.testing.assert_allclose(jax.jit(head.apply)(params, noisy, hidden, times), wanted, atol=2e-4)
