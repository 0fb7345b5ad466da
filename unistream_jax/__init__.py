"""Train and run streaming speech models in JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unistream_jax.errors import CutOffWarning, UserError

if TYPE_CHECKING:
    from os import PathLike

    from unistream_jax.streaming.model import StreamingModel

__all__ = ["CutOffWarning", "UserError", "load"]


def load(folder: str | PathLike[str]) -> StreamingModel:
    """Opens a model folder, ready to `listen()` and `speak()`."""
    # Imported here so that `unistream --help` does not wait for JAX.
    from unistream_jax.streaming.model import StreamingModel

    return StreamingModel.open(folder)
