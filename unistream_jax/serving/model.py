"""The base of every system's loaded model, and the function that opens a folder as one."""

import functools
from collections.abc import Callable
from os import PathLike
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.errors import UserError
from unistream_jax.layers.network import HEAD_PREFIX
from unistream_jax.locations import locate
from unistream_jax.registry import SYSTEMS
from unistream_jax.weights.model_folder import ModelFolder, loaded_fingerprint


class LoadedModel:
    """A model that is ready for inference. A system registers its subclass with `register_system`.

    Attributes:
        name: The folder that it came from, for messages.
        text: Its text tokenizer.
        heads: The heads that users trained with it, by name, as functions of hidden states.
    """

    title: ClassVar[str]  # The system's name in messages, such as "Uni-Stream".

    def __init__(
        self, folder: ModelFolder, name: str = "this model", precision: str = "auto"
    ) -> None:
        self.name, self.text, self._parts = name, folder.text, folder.parts
        self._params: dict[str, PyTree] = {}  # A subclass adds its weights as it serves them.
        self.heads: dict[str, Callable[..., Any]] = {
            part.removeprefix(HEAD_PREFIX): functools.partial(
                head.apply, {"params": jax.tree.map(np.asarray, folder.params.get(part, {}))}
            )
            for part, head in folder.parts.items()
            if part.startswith(HEAD_PREFIX)
        }

    @classmethod
    def load(cls, folder: str | PathLike[str], precision: str = "auto") -> Self:
        """Opens a model folder, and refuses one whose model is not of this class."""
        opened = ModelFolder.open(locate(folder), lazy=True)
        if opened.system is None:
            raise UserError(f"{folder}: holds {opened.contents} alone, not a whole model")
        kind = SYSTEMS.require(opened.system, str(folder))
        if not issubclass(kind, cls):
            raise UserError(f"{folder}: holds no {cls.title} model, but a {kind.title} model")
        return kind(opened, str(folder), precision)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the config, the tokenizer and the weights at their inference precision."""
        return loaded_fingerprint(self._parts, self._params, self.text)


def load(folder: str | PathLike[str], precision: str = "auto") -> LoadedModel:
    """Opens a model folder of any system. Each system's own `load` returns its own type.

    Args:
        folder: A local folder or a `gs://` path.
        precision: The weights' type for inference: `auto`, `float32`, `bfloat16` or `int8`.
    """
    return LoadedModel.load(folder, precision)


class AsrModel(LoadedModel):
    """A model that can transcribe."""

    title = "ASR"


class CodecModel(LoadedModel):
    """A model that can encode, decode and convert speech."""

    title = "codec"
