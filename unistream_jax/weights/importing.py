"""Turns a checkpoint from the hub into a model folder. It needs no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from flax.traverse_util import unflatten_dict

from unistream_jax.errors import TransientError, UserError, first_line
from unistream_jax.faults import causes
from unistream_jax.folders import read_json
from unistream_jax.hub_client import hub_client
from unistream_jax.locations import is_remote, local_copy, locate
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights.converter import ConfigReader, Converter, import_converter, renamed
from unistream_jax.weights.model_folder import ModelFolder
from unistream_jax.weights.tensor_files import check_shapes, open_tensors

# What transformers needs beside the weights. An export gives these back.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class Imported:
    """An opened checkpoint. `model` reads its tensors on demand.

    Attributes:
        tensors: How many of the checkpoint's tensors the model uses.
        left_out: The names of the others, by reason.
    """

    model: ModelFolder
    converter: Converter
    tensors: int
    left_out: dict[str, list[str]]

    def report(self) -> str:
        """Returns a line on what was imported, and one for each reason to leave tensors out."""
        lines = [f"imported {self.tensors} tensors"]
        for reason, names in self.left_out.items():
            many = f"{len(names)} tensors {self.converter.unused.get(reason)}*"
            lines.append(f"left out {many if len(names) > 1 else names[0]}: {reason}")
        return "\n".join(lines)


def fetch(source: str, files: Sequence[str] = ("*.json", "*.jinja", "model*.safetensors")) -> Path:
    """Returns a local folder for a folder or a hub id."""
    path = locate(source)
    if path.is_dir():
        return local_copy(path)
    if path.exists() or is_remote(path) or source.count("/") != 1 or source[0] in "./~":
        raise UserError(f"{source}: is neither a folder nor a hub id such as owner/name")
    try:
        return Path(hub_client().snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # The hub's errors share no narrower type.
        codes = [getattr(getattr(x, "response", None), "status_code", 0) for x in causes(error)]
        if any(code == 429 or code >= 500 for code in codes):
            raise TransientError(
                f"{source}: the hub is unavailable ({first_line(error)})"
            ) from None
        raise UserError(
            f"{source}: no such folder, and the hub did not give it ({first_line(error)})"
        ) from None


def open_checkpoint(source: str, tokenizer: str | None = None) -> Imported:
    """Opens a checkpoint. If it has no tokenizer, `tokenizer` names a file, folder or hub id."""
    folder = fetch(source)
    if not (folder / "config.json").is_file():
        raise UserError(f"{source}: has no config.json")
    if "format" in (fields := read_json(folder / "config.json")):
        raise UserError(f"{source}: is a {fields['format']} already")
    converter = import_converter(reader := ConfigReader(fields, f"{source}/config.json"))
    stored = open_tensors(folder)
    tensors = {renamed(name, *converter.spellings): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise UserError(f"{source}: holds a tensor under two names")
    text = text_tokenizer(folder, source, tokenizer)
    parts = converter.read_config(reader, text.size)
    if text.size > (network := parts[converter.network]).vocabulary:
        raise UserError(
            f"{source}: has rows for {network.vocabulary} tokens; the tokenizer has {text.size}"
        )
    left_out = {
        reason: names
        for reason, prefix in converter.unused.items()
        if (names := [name for name in tensors if name.startswith(prefix)])
    }
    head, table = tensors.get("lm_head.weight"), tensors.get(converter.foreign_name("embedding"))
    if network.tied_text_head and head and table:
        if np.array_equal(head, table):
            left_out["it equals the embedding, to which it is tied"] = ["lm_head.weight"]
        else:  # As in transformers, a head with values of its own is not tied after all.
            parts[converter.network] = replace(network, tied_text_head=False)
    for name in (name for names in left_out.values() for name in names):
        del tensors[name]

    links = converter.links(parts)
    check_shapes(tensors, {n: x.torch_shape for x in links.values() for n in x.names}, source)
    params = {name: np.array(value, np.float32) for name, value in converter.constants.items()} | {
        name: link.imported(tensors) for name, link in links.items()
    }
    present = [n for n in COMPANIONS if converter.transformers_reads and (folder / n).is_file()]
    companions = {name: (folder / name).read_bytes() for name in present}
    model = ModelFolder(parts, unflatten_dict(params, sep="/"), text, companions)
    return Imported(model, converter, len(tensors), left_out)


def text_tokenizer(folder: Path, source: str, named: str | None) -> TextTokenizer:
    """Opens the tokenizer that the user named, or else the checkpoint's own."""
    if named is None and not (folder / "tokenizer.json").is_file():
        # Some checkpoints only name that of their text model.
        settings = folder / "preprocessor_config.json"
        named = (
            read_json(settings).get("language_model_pretrained_name") if settings.is_file() else ""
        )
        if not named or not isinstance(named, str):
            raise UserError(f"{source}: has no tokenizer.json; name one with --tokenizer")
    if named is not None and Path(named).is_file():
        return TextTokenizer.open(Path(named))
    return TextTokenizer.open(
        (fetch(named, ["tokenizer.json"]) if named else folder) / "tokenizer.json"
    )
