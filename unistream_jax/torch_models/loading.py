"""Loads PyTorch models, and lets them share a GPU with JAX."""

import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.hub_client import hub_client
from unistream_jax.progress import say

RATE = 16_000  # The sample rate of every model's input.


def gpu_sharing_variables() -> dict[str, str]:
    """Returns the variables that keep JAX from preallocating, unless the user has set them."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    return {name: os.environ.get(name, "false")}


def share_gpu_with_pytorch() -> None:
    """Turns off JAX's preallocation of GPU memory. It must be called before JAX starts."""
    os.environ.update(gpu_sharing_variables())


def release_pytorch_memory() -> None:
    """Frees the GPU memory that PyTorch caches for unused models, so that JAX can have it."""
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


def pretrained(kind: str, name: str) -> Any:
    """Loads transformers' class `kind` by hub id or folder, with weights from safetensors only."""
    torch = import_extra("torch", "judges", name)
    transformers = import_extra("transformers", "judges", name)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader = getattr(transformers, kind)
    is_model = issubclass(loader, torch.nn.Module)
    options = {"use_safetensors": True, "dtype": torch.float32} if is_model else {}
    hub_client()  # transformers downloads through it.
    try:
        loaded = loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: cannot be loaded ({first_line(error)})") from None
    if not is_model:
        return loaded
    return on_best_device(torch, name, loaded.eval().requires_grad_(False).to)


def architectures(name: str) -> list[str]:
    return pretrained("AutoConfig", name).architectures or []


def model_input(samples: Samples, min_seconds: float = 0.1, max_seconds: int = 60) -> Samples:
    """Returns the clip at `RATE`, padded or cut to a length that a model accepts."""
    audio = resample(samples, SAMPLE_RATE, RATE)[: max_seconds * RATE]
    return np.pad(audio, (0, max(0, round(min_seconds * RATE) - len(audio))))
