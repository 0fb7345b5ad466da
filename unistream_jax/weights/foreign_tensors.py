"""Links a tensor of a model folder to its name and arrangement in a PyTorch checkpoint."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unistream_jax.weights.tensor_files import LazyTensor

Renames = Mapping[str, str | Callable[[re.Match[str]], str]]  # Regular expressions, in order.
Shape = tuple[int, ...]
Arrangement = tuple[Shape, Shape, tuple[int, ...]]  # A `Link`'s last three fields.

# These lead to transformers' names, without the prefix `model.`. `*` stands for a layer's number.
TRANSFORMER_NAMES: Renames = {
    r"/(kernel|scale|taps)$": "/weight",
    r"^embedding": "language_model/embed_tokens/weight",
    r"^lm_head": "lm_head/weight",
    r"^backbone/layers": "backbone/layers/*",
    r"^backbone": "language_model",
    r"/([qkvo]_proj)": r"/self_attn/\1",
}


def renamed(name: str, *tables: Renames) -> str:
    """Applies every substitution of the tables in turn."""
    for table in tables:
        for pattern, replacement in table.items():
            name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Link:
    """A tensor here is PyTorch's after `reshape(split).transpose(order)`, with its axes merged.

    The transformer's layers are one tensor here, and have one of `names` each in PyTorch.
    """

    names: tuple[str, ...]
    stacked: bool
    shape: Shape
    torch_shape: Shape
    split: Shape
    order: tuple[int, ...]

    def imported(self, tensors: Mapping[str, Any]) -> LazyTensor:
        """Returns this tensor, given a checkpoint's tensors by name."""
        types = {tensors[name].dtype for name in self.names}
        dtype = types.pop() if len(types) == 1 else np.dtype(np.float32)

        def read() -> np.ndarray:
            result = np.empty((len(self.names), *self._transposed), dtype)
            for index, name in enumerate(self.names):
                part = np.asarray(tensors[name], dtype).reshape(self.split)
                _bits(result)[index] = _bits(part).transpose(self.order)
            return result.reshape(self.shape)

        return LazyTensor.computed(self.shape, dtype, read)

    def exported(self, tensor: Any) -> dict[str, LazyTensor]:
        """Returns the checkpoint's tensors for this one, by name."""

        def read(index: int) -> np.ndarray:
            part = np.asarray(tensor[index] if self.stacked else tensor).reshape(self._transposed)
            restored = np.array(_bits(part).transpose(np.argsort(self.order)), order="C")
            return restored.view(part.dtype).reshape(self.torch_shape)

        return {
            name: LazyTensor.computed(
                self.torch_shape, tensor.dtype, functools.partial(read, index)
            )
            for index, name in enumerate(self.names)
        }

    @property
    def _transposed(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)


def _bits(array: np.ndarray) -> np.ndarray:
    """Views the values as integers, which NumPy moves much faster than bfloat16."""
    return array.view(f"u{array.itemsize}")
