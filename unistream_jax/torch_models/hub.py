"""Loads a judge from transformers, by hub id or from a folder."""

from typing import Any

from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.hub_client import hub_client
from unistream_jax.torch_models.device import on_best_device


def pretrained(kind: str, name: str) -> Any:
    """`kind` names a class of transformers. Weights are read from safetensors only."""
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
