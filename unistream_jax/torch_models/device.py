"""How PyTorch models share a GPU with JAX."""

import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from unistream_jax.progress import say


def share_gpu_with_pytorch() -> None:
    """Call it before JAX starts, which then takes memory as it needs it and not all at once."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def release_pytorch_memory() -> None:
    """PyTorch would keep the memory of the models that are no longer used from JAX."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def on_best_device[T](torch: Any, name: str, place: Callable[[str], T]) -> T:
    """Calls `place` with "cuda", or with "cpu" where there is no GPU or no room on it."""
    if not torch.cuda.is_available():
        return place("cpu")
    try:
        return place("cuda")
    except torch.OutOfMemoryError:
        say(
            f"warning: {name} does not fit on the GPU, so it runs on the CPU; if JAX holds the "
            "memory, set XLA_PYTHON_CLIENT_PREALLOCATE=false"
        )
    placed = place("cpu")
    torch.cuda.empty_cache()
    return placed
