"""The model folder: a JSON config, safetensors and a tokenizer file. Nothing is unpickled."""

import functools
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from unistream_jax import schema
from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.tts_layouts import TtsLayout
from unistream_jax.folders import FolderFormat, Header, new_folder
from unistream_jax.locations import local_copy
from unistream_jax.models.language_model import LanguageModel, LanguageModelConfig
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig
from unistream_jax.models.speech_tokenizers.vibevoice import VibeVoiceConfig
from unistream_jax.models.unistream.config import Sampling, UniStreamConfig
from unistream_jax.models.unistream.model import UniStream
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights.tensor_files import (
    LazyTensor,
    check_shapes,
    open_tensors,
    write_tensors,
)

_COMPANION = "source."


def _without_remat(header: Header) -> Header:
    """Version 1 stored a setting that belongs to training."""
    if isinstance(network := header.get("unistream"), dict):
        network.get("backbone", {}).pop("remat", None)
    return header


FORMAT = FolderFormat("unistream model", "config.json", [_without_remat])


@dataclass(frozen=True)
class ModelConfig:
    """What a folder holds: a speech tokenizer, that and a Uni-Stream, or an imported text model.

    A layout is None for a task that the model was not trained on.
    """

    speech_tokenizer: SpectralConfig | VibeVoiceConfig | None = None
    unistream: UniStreamConfig | None = None
    asr: AsrLayout | None = None
    tts: TtsLayout | None = None
    sampling: Sampling = Sampling()
    language_model: LanguageModelConfig | None = None

    def init_params(self, key: jax.Array) -> dict[str, PyTree]:
        params = {}
        if self.speech_tokenizer:
            params["speech_tokenizer"] = self.speech_tokenizer.init_params(key)
        if self.unistream:
            params["unistream"] = UniStream(self.unistream).init_params(key)
        if self.language_model:
            params["language_model"] = LanguageModel(self.language_model).init_params(key)
        return params

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By flat name, such as `unistream/backbone/norm/scale`."""
        return dict(_shapes(ModelConfig(self.speech_tokenizer))) | dict(
            _shapes(ModelConfig(None, self.unistream, language_model=self.language_model))
        )


@functools.cache
def _shapes(config: ModelConfig) -> list[tuple[str, tuple[int, ...]]]:
    """Cached part by part: tracing the `vibevoice` tokenizer takes seconds."""
    tree = jax.eval_shape(lambda: config.init_params(jax.random.key(0)))
    return [(name, leaf.shape) for name, leaf in flatten_dict(tree, sep="/").items()]


@dataclass(frozen=True)
class ModelFolder:
    """`params` has a key for each network in `config`.

    `companions` are an imported model's small files, by name, which an export gives back.
    """

    config: ModelConfig
    params: dict[str, PyTree]
    text: TextTokenizer
    companions: dict[str, bytes] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        words = self.text.vocabulary
        with new_folder(folder) as scratch:
            write_tensors(scratch, dict(sorted(flatten_dict(self.params, sep="/").items())))
            self.text.save(scratch / "tokenizer.json")
            for name, content in self.companions.items():
                (scratch / f"{_COMPANION}{name}").write_bytes(content)
            FORMAT.write_header(scratch, asdict(self.config) | {"words": words and sorted(words)})

    @classmethod
    def open(cls, folder: Path, lazy: bool = False) -> Self:
        """With `lazy`, the parameters stay on disk until `np.asarray` reads them."""
        header = FORMAT.read_header(folder)
        origin, local = str(folder / FORMAT.header), local_copy(folder)
        words = schema.parse(list[str], header.pop("words", None) or [], origin)
        config = schema.parse(ModelConfig, header, origin)
        text = TextTokenizer.open(local / "tokenizer.json", words or None)
        tensors = open_tensors(local)
        check_shapes(tensors, config.shapes(), folder)
        params = unflatten_dict(tensors, sep="/")
        companions = {
            path.name.removeprefix(_COMPANION): path.read_bytes()
            for path in local.glob(f"{_COMPANION}*")
        }
        return cls(config, params if lazy else jax.tree.map(np.asarray, params), text, companions)

    @classmethod
    def outline(cls, config: ModelConfig, text: TextTokenizer) -> Self:
        """A model that has not been made yet: its shapes, with no memory behind them."""
        tensors = {
            name: LazyTensor.computed(shape, np.float32, functools.partial(np.ones, shape, "f"))
            for name, shape in config.shapes().items()
        }
        return cls(config, unflatten_dict(tensors, sep="/"), text)
