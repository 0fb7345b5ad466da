"""Where each of this project's tensors lives in other checkpoints, and in which arrangement."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from unistream_jax.weights.model_folder import ModelConfig
from unistream_jax.weights.tensor_files import LazyTensor

Naming = Literal["text", "transformers_tts", "transformers_asr", "original"]
Renames = Mapping[str, str]  # Regular expressions, applied in order.
Shape = tuple[int, ...]

# From this project's names to those of transformers' `vibevoice`, without its prefix `model.`.
# `*` stands for each of the stacked layers.
_TO_TRANSFORMERS: Renames = {
    r"^(unistream|language_model)/": "",
    r"/(kernel|scale|taps)$": "/weight",
    r"^embedding": "language_model/embed_tokens/weight",
    r"^lm_head": "lm_head/weight",
    r"^backbone/layers": "backbone/layers/*",
    r"^backbone": "language_model",
    r"/([qkvo]_proj)": r"/self_attn/\1",
    r"^latent_scale": "latent_scaling_factor",
    r"^latent_bias": "latent_bias_factor",
    r"connector/fc": "connector/linear_",
    r"connector/norm": "connector/act",
    r"^acoustic_connector": "multi_modal_projector",
    r"/noisy_proj": "/noisy_images_proj",
    r"/time_fc": "/timestep_proj/fc",
    r"/modulation_(\d+)": r"/layers/\1/linear",
    r"/(norm|ffn)_(\d+)": r"/layers/\2/\1",
    r"/final_modulation": "/final_layer/linear_1",
    r"/final_proj": "/final_layer/linear_2",
    r"^speech_tokenizer/semantic": "semantic_tokenizer_encoder",
    r"^speech_tokenizer": "audio_tower",
    r"/conv_(\d+)/linear": r"/STAGE\1/conv/conv",
    r"/up_(\d+)(/linear)?": r"/STAGE\1/convtr/convtr",
    r"/block_(\d+)_(\d+)": r"/STAGE\1/stage/\2",
    r"/head/linear": "/head/conv",
    r"/mixer": "/mixer/conv",
    r"/linear([12])": r"/ffn/linear\1",
    r"/": ".",
}
_FURTHER: dict[Naming, Renames] = {
    "transformers_tts": {},
    "text": {r"^language_model\.": ""},
    "transformers_asr": {
        r"^audio_tower\.encoder": "acoustic_tokenizer_encoder",
        r"^multi_modal_projector\.": "multi_modal_projector.acoustic_",
        r"^semantic_connector\.": "multi_modal_projector.semantic_",
        r"_act\.": "_norm.",
    },
    "original": {
        r"^audio_tower": "acoustic_tokenizer",
        r"^semantic_tokenizer_encoder": "semantic_tokenizer.encoder",
        r"encoder\.STAGE(\d+)\.conv": r"encoder.downsample_layers.\1.0.conv",
        r"decoder\.STAGE(\d+)\.conv": r"decoder.upsample_layers.\1.0.conv",
        r"STAGE(\d+)\.stage": r"stages.\1",
        r"\.head\.conv": ".head.conv.conv",
        r"\.mixer\.conv": ".mixer.conv.conv.conv",
        r"^multi_modal_projector": "acoustic_connector",
        r"connector\.linear_": "connector.fc",
        r"connector\.act": "connector.norm",
        r"^diffusion_head": "prediction_head",
        r"timestep_proj\.fc1": "t_embedder.mlp.0",
        r"timestep_proj\.fc2": "t_embedder.mlp.2",
        r"(layers\.\d+)\.linear\.": r"\1.adaLN_modulation.1.",
        r"final_layer\.linear_1": "final_layer.adaLN_modulation.1",
        r"final_layer\.linear_2": "final_layer.linear",
        r"^latent_": "speech_",
    },
}
# Names that other releases of transformers and its converters wrote for the same tensors.
_SPELLINGS: Renames = {
    r"^model\.": "",
    r"^language_model\.lm_head": "lm_head",
    r"^language_model\.model\.": "language_model.",
    r"timestep_embedder\.layer_": "timestep_proj.fc",
    r"^(?!lm_head)": "model.",
}


def _rename(name: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def standard_spelling(name: str) -> str:
    return _rename(name, _SPELLINGS)


def foreign_name(name: str, naming: Naming) -> str:
    name = _rename(_rename(name, _TO_TRANSFORMERS), _FURTHER[naming])
    name = re.sub(r"STAGE(\d+)", lambda m: f"conv_layers.{int(m[1]) - 1}", name)
    return standard_spelling(name.replace("conv_layers.-1", "stem"))


@dataclass(frozen=True)
class Link:
    """One tensor here is `theirs.reshape(split).transpose(order)`, with its axes merged.

    The transformer's layers are one tensor here, and one each in `names`.
    """

    names: tuple[str, ...]
    stacked: bool
    ours: Shape
    theirs: Shape
    split: Shape
    order: tuple[int, ...]

    def imported(self, tensors: Mapping[str, Any]) -> LazyTensor:
        types = {tensors[name].dtype for name in self.names}
        dtype = types.pop() if len(types) == 1 else np.dtype(np.float32)

        def read() -> np.ndarray:
            result = np.empty((len(self.names), *self._turned), dtype)
            for index, name in enumerate(self.names):
                part = np.asarray(tensors[name], dtype).reshape(self.split)
                _bits(result)[index] = _bits(part).transpose(self.order)
            return result.reshape(self.ours)

        return LazyTensor.computed(self.ours, dtype, read)

    def exported(self, tensor: Any) -> dict[str, LazyTensor]:
        def read(index: int) -> np.ndarray:
            part = np.asarray(tensor[index] if self.stacked else tensor).reshape(self._turned)
            turned_back = np.array(_bits(part).transpose(np.argsort(self.order)), order="C")
            return turned_back.view(part.dtype).reshape(self.theirs)

        return {
            name: LazyTensor.computed(self.theirs, tensor.dtype, functools.partial(read, index))
            for index, name in enumerate(self.names)
        }

    @property
    def _turned(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)


def _bits(array: np.ndarray) -> np.ndarray:
    """NumPy moves integers much faster than bfloat16."""
    return array.view(f"u{array.itemsize}")


def links(config: ModelConfig, naming: Naming) -> dict[str, Link]:
    """By this project's flat name."""
    shapes, result = config.shapes(), {}
    for name, shape in shapes.items():
        foreign = foreign_name(name, naming)
        stacked = "*" in foreign
        names = [foreign.replace("*", str(i)) for i in range(shape[0] if stacked else 1)]
        arrangement = _arrangement(name, shape[stacked:], shapes, config)
        result[name] = Link(tuple(names), stacked, shape, *arrangement)
    return result


def _arrangement(
    name: str, shape: Shape, shapes: Mapping[str, Shape], config: Any
) -> tuple[Shape, Shape, tuple[int, ...]]:
    """PyTorch's shape for a tensor, and the `split` and `order` that lead from it to `shape`."""
    if name.endswith("/taps"):
        return (shape[1], 1, shape[0]), shape[::-1], (1, 0)
    if not name.endswith("/kernel"):
        return shape, (math.prod(shape),), (0,)
    inputs, outputs = shape
    if not name.endswith("/linear/kernel"):
        return (outputs, inputs), (outputs, inputs), (1, 0)
    if "/up_" in name:
        (width,) = shapes[name.replace("linear/kernel", "bias")]
        stride = outputs // width
        return (inputs // 2, width, 2 * stride), (inputs // 2, width, 2, stride), (2, 0, 3, 1)
    _, part, layer, *_ = name.split("/")
    network = getattr(config.speech_tokenizer, "semantic" if part == "semantic" else "acoustic")
    sizes: Sequence[int] = [network.taps, *(2 * stride for stride in network.strides)]
    taps = network.taps if layer == "head" else sizes[int(layer.removeprefix("conv_"))]
    return (outputs, inputs // taps, taps), (outputs, inputs // taps, taps), (2, 1, 0)
