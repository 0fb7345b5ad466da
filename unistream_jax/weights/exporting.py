"""Writes a model folder as a checkpoint that transformers loads."""

import json
from collections import Counter
from pathlib import Path

from flax.traverse_util import flatten_dict

from unistream_jax.folders import new_folder
from unistream_jax.weights.converter import export_converter
from unistream_jax.weights.model_folder import ModelFolder
from unistream_jax.weights.tensor_files import LazyTensor, write_tensors


def export_to_transformers(model: ModelFolder, folder: Path, name: str = "this model") -> None:
    """Writes a checkpoint in which every tensor keeps its type and its bits.

    Custom heads are left out, since transformers has no place for them.
    """
    converter = export_converter(model := model.without_heads(), name)
    source = json.loads(model.companions.get("config.json", b"{}"))
    configs = converter.write_config(model, source, name)
    params, tensors = flatten_dict(model.params, sep="/"), dict[str, LazyTensor]()
    for flat_name, link in converter.links(model.parts).items():
        tensors |= link.exported(params[flat_name])
    if converter.stores_tied_head:
        tensors.setdefault("lm_head.weight", tensors[converter.foreign_name("embedding")])
    # A fine-tune is fp32, beside a speech tokenizer that may be bf16.
    types = Counter(tensor.dtype.name for key, tensor in tensors.items() if ".self_attn." in key)
    configs["config.json"]["dtype"] = types.most_common(1)[0][0]
    configs["config.json"].pop("torch_dtype", None)
    configs["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    files = {file: json.dumps(x, indent=2).encode() + b"\n" for file, x in configs.items()}
    files |= {file: content for file, content in model.companions.items() if file != "config.json"}
    with new_folder(folder) as scratch:
        write_tensors(scratch, tensors)
        model.text.save(scratch / "tokenizer.json")
        for file, content in files.items():
            (scratch / file).write_bytes(content)
