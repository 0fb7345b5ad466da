"""The model folder: a JSON config, safetensors and a tokenizer file. Nothing is unpickled."""

import functools
import hashlib
import json
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import jax
import ml_dtypes
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from unistream_jax import schema
from unistream_jax.errors import UserError
from unistream_jax.folders import FolderFormat, Header, new_folder, read_json
from unistream_jax.layers.network import HEAD_PREFIX
from unistream_jax.locations import local_copy
from unistream_jax.registry import PARTS, SYSTEMS, part_type
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights import integrity
from unistream_jax.weights.integrity import TOKENIZER
from unistream_jax.weights.tensor_files import LazyTensor, check_shapes, open_tensors, write_tensors

_COMPANION = "source."
_BYTES = 256  # A byte-level BPE's first tokens.
OWN_FILES = re.compile(
    r"(config|checksums|tokenizer)\.json|source\..+"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
# Version 2 had a field for every part of every system. `{}` stands for the part's `kind`.
_VERSION_2_TYPES = {
    "speech_tokenizer": "{}",
    "unistream": "unistream/model",
    "asr": "unistream/asr",
    "tts": "unistream/{}",
    "sampling": "unistream/sampling",
    "mean_flow_head": "unistream/mean_flow_head",
    "cyclecodec": "cyclecodec/model",
    "semantic_tokenizer": "flashtts/semantic_tokenizer",
    "flashtts": "flashtts/model",
    "draft_heads": "flashtts/mtp_heads",
    "token_to_mel": "flashtts/token_to_mel",
    "token_sampling": "flashtts/sampling",
    "default_speaker": "flashtts/default_speaker",
    "speller": "ctc_aligner",
    "discriminators": "discriminators/{}",
}


def _with_typed_parts(header: Header) -> Header:
    """Migrates version 2."""
    found = {name: x for name, x in header.items() if x and name != "words"}
    for owner, setting in (("unistream", "sampling"), ("flashtts", "token_sampling")):
        if owner not in found:
            found.pop(setting, None)
    if "default_speaker" in found:
        found["default_speaker"] = {"vector": found["default_speaker"]}
    if isinstance(network := found.get("unistream"), dict) and "markers" in network:
        network["special_tokens"] = network.pop("markers")
    parts = {}
    for name, config in found.items():
        kind = config.get("kind") if isinstance(config, dict) else None
        parts[name] = {"type": _VERSION_2_TYPES.get(name, name).format(kind), "config": config}
    reads_text = not found.keys().isdisjoint(("speech_tokenizer", "language_model", "flashtts"))
    return {"parts": parts, "tokenizer": reads_text, "words": header.get("words")}


FORMAT = FolderFormat("unistream model", "config.json", [_with_typed_parts], oldest=2)


@dataclass(frozen=True)
class _StoredPart:
    type: str
    config: dict[str, Any]


@dataclass(frozen=True)
class _Header:
    parts: dict[str, _StoredPart]
    tokenizer: bool
    words: list[str] | None


@dataclass(frozen=True)
class ModelFolder:
    """A stored model: named parts, the weights of those that are networks, and a tokenizer.

    Each part is an instance of a class registered with `register_part`. A part that is None is
    left out, so `ModelFolder(vars(config), params)` takes a system's typed config.
    """

    parts: Mapping[str, Any]
    params: dict[str, PyTree] = field(default_factory=dict)
    text: TextTokenizer = field(default_factory=TextTokenizer.empty)
    # An imported model's small files, by name, which an export gives back.
    companions: dict[str, bytes] = field(default_factory=dict)
    trained_on: tuple[str, ...] = ()  # The fingerprints of data sets, as far as they are known.

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", {n: x for n, x in self.parts.items() if x is not None})

    @property
    def networks(self) -> dict[str, Any]:
        """The parts that have weights."""
        return {name: part for name, part in self.parts.items() if hasattr(part, "init_params")}

    @property
    def system(self) -> str | None:
        """The system that its parts belong to. A vocoder or a text model alone has none."""
        types = (part_type(part).partition("/") for part in self.parts.values())
        return next((name for name, slash, _ in types if slash and SYSTEMS.get(name)), None)

    @property
    def contents(self) -> str:
        """Its networks in words, for messages."""
        names = ("text_model" if name == "language_model" else name for name in self.networks)
        return " and ".join(f"a {name.replace('_', ' ')}" for name in names) or "no network"

    def config[T](self, kind: type[T], origin: str = "this model") -> T:
        """Returns a typed config: a dataclass whose fields are named after parts."""
        own = fields(kind)  # type: ignore[arg-type]
        for each in own:
            if each.name not in self.parts and each.default is MISSING:
                raise UserError(f"{origin}: holds {self.contents}, and no part '{each.name}'")
        return kind(**{x.name: self.parts[x.name] for x in own if x.name in self.parts})

    def init_params(self, key: jax.Array) -> dict[str, PyTree]:
        """Returns fresh weights for every network."""
        return {name: network.init_params(key) for name, network in self.networks.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each weight's shape by flat name, such as `vocoder/stem/kernel`."""
        return {
            f"{part}/{name}": shape
            for part, network in self.networks.items()
            for name, shape in _shapes(network)
        }

    def with_parts(self, **parts: Any) -> Self:
        """Returns a copy with these parts added or replaced. None removes a part."""
        return replace(self, parts={**self.parts, **parts})

    def with_network(self, name: str, network: Any, weights: PyTree) -> Self:
        """Returns a copy with this network, and all, some or none of its weights."""
        return replace(self.with_parts(**{name: network}), params=self.params | {name: weights})

    def without(self, *names: str) -> Self:
        """Returns a copy without these parts and their weights."""
        params = {name: part for name, part in self.params.items() if name not in names}
        return replace(self.with_parts(**dict.fromkeys(names)), params=params)

    def without_heads(self) -> Self:
        """Drops users' heads, which no longer fit once the network that they read trains on."""
        return self.without(*(name for name in self.parts if name.startswith(HEAD_PREFIX)))

    def save(self, folder: Path) -> None:
        """Writes the folder whole or not at all."""
        words = self.text.vocabulary
        parts = {
            name: {"type": part_type(part), "config": schema.to_json(part)}
            for name, part in self.parts.items()
        }
        header = {"parts": parts, "tokenizer": self.text.size > 0, "words": words and sorted(words)}
        with new_folder(folder) as scratch:
            write_tensors(scratch, dict(sorted(flatten_dict(self.params, sep="/").items())))
            if self.text.size:
                self.text.save(scratch / TOKENIZER)
            for name, content in self.companions.items():
                (scratch / f"{_COMPANION}{name}").write_bytes(content)
            integrity.write_checksums(scratch, self.trained_on)
            FORMAT.write_header(scratch, header)

    @classmethod
    def open(cls, folder: Path, lazy: bool = False) -> Self:
        """Reads and verifies a folder. With `lazy`, weights stay on disk until `np.asarray`."""
        origin = str(folder / FORMAT.header)
        header, local = (
            schema.parse(_Header, FORMAT.read_header(folder), origin),
            local_copy(folder),
        )
        parts = {
            name: schema.parse(PARTS.require(part.type, origin), part.config, f"{origin}: {name}")
            for name, part in header.parts.items()
        }
        model = cls(parts)
        if header.tokenizer:
            model = replace(model, text=TextTokenizer.open(local / TOKENIZER, header.words or None))
        tensors = open_tensors(local)
        check_shapes(tensors, model.shapes(), folder)
        if stored := integrity.stored_checksums(folder):
            integrity.verify_checksums(local, stored.crc32, folder)
        elif _has_foreign_tokenizer(model):
            raise UserError(f"{folder / TOKENIZER}: belongs to another model")
        else:
            integrity.check_stored_values(local, folder)
        params = unflatten_dict(tensors, sep="/")
        companions = {
            path.name.removeprefix(_COMPANION): path.read_bytes()
            for path in local.glob(f"{_COMPANION}*")
        }
        params = params if lazy else jax.tree.map(np.asarray, params)
        return cls(parts, params, model.text, companions, stored.trained_on if stored else ())

    @classmethod
    def abstract(cls, parts: Mapping[str, Any], text: TextTokenizer | None = None) -> Self:
        """Returns a model that has not been made yet: its shapes, with no memory behind them."""
        tensors = {
            name: LazyTensor.computed(shape, np.float32, functools.partial(np.ones, shape, "f"))
            for name, shape in cls(parts).shapes().items()
        }
        return cls(parts, unflatten_dict(tensors, sep="/"), text or TextTokenizer.empty())

    @classmethod
    def random(
        cls, parts: Mapping[str, Any], text: TextTokenizer, table_rows: int | None = None
    ) -> Self:
        """Returns a model for timings, whose bf16 weights are made when they are read.

        Token tables are zero from `table_rows` on, so that the model never emits those tokens.
        """

        def read(name: str, shape: tuple[int, ...], index: Any) -> np.ndarray:
            # A short pattern is repeated, since drawing billions would take longer than a timing.
            shape = shape[1:] if isinstance(index, int) else shape  # All layers are alike.
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            size = math.prod(shape[1:] if "/layers/" in name and index is ... else shape)
            pattern = rng.normal(name.endswith("scale"), 0.02, min(size, 65_521))
            values = np.resize(np.resize(pattern.astype(ml_dtypes.bfloat16), size), shape)
            if table_rows is not None and name.endswith(("embedding", "lm_head")):
                values[table_rows:] = 0
            return values

        dtype = np.dtype(ml_dtypes.bfloat16)
        tensors = {
            name: LazyTensor(shape, dtype, functools.partial(read, name, shape))
            for name, shape in cls(parts).shapes().items()
        }
        return cls(parts, unflatten_dict(tensors, sep="/"), text)


@functools.cache
def _shapes(network: Any) -> list[tuple[str, tuple[int, ...]]]:
    """This is cached, since tracing a waveform network takes seconds."""
    tree = jax.eval_shape(lambda: network.init_params(jax.random.key(0)))
    return [(name, leaf.shape) for name, leaf in flatten_dict(tree, sep="/").items()]


def _has_foreign_tokenizer(model: ModelFolder) -> bool:
    """Whether the config shows that the model was trained with another tokenizer."""
    text = model.text
    if text.vocabulary:  # It was trained on these words alone, so its merges are parts of them.
        words = " ".join(text.vocabulary)
        pieces = (" ".join(text.decode_words([token])) for token in range(_BYTES, text.size))
        if any(piece not in words and "\ufffd" not in piece for piece in pieces):
            return True
    readers = (part for part in model.parts.values() if hasattr(part, "fits_tokenizer"))
    return not all(part.fits_tokenizer(text.size) for part in readers)


def model_fingerprint(folder: Path) -> str:
    """Returns a digest of a folder, which changes with the config, the tokenizer or any weight."""
    # Of the header as it is stored, so that a later migration does not make stages run again.
    header = read_json(folder / FORMAT.header)
    header = {name: x for name, x in header.items() if name not in ("format", "version")}
    stored = integrity.stored_checksums(folder)
    checksums = stored.crc32 if stored else integrity.checksums(local_copy(folder))
    return hashlib.sha256(json.dumps([header, checksums], sort_keys=True).encode()).hexdigest()


def loaded_fingerprint(parts: Mapping[str, Any], params: PyTree, text: TextTokenizer) -> str:
    """Returns a digest of a loaded model, wherever it was stored. It changes with the precision."""
    tokens = [text.decode_words([token]) for token in range(text.size)]
    described = [{name: schema.to_json(x) for name, x in parts.items()}, tokens]
    described.append(sorted(text.vocabulary or ()))
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
