"""Opens a model folder as the system that it holds."""

from os import PathLike
from typing import Any

from unistream_jax.compilation import use_compilation_cache
from unistream_jax.errors import UserError
from unistream_jax.locations import locate
from unistream_jax.streaming.codec import Codec
from unistream_jax.streaming.flashtts.model import FlashTts
from unistream_jax.streaming.model import StreamingModel
from unistream_jax.weights.model_folder import ModelFolder

_NAMES = {StreamingModel: "Uni-Stream", Codec: "CycleCodec", FlashTts: "FlashTTS"}


def load(folder: str | PathLike[str], precision: Any = "auto") -> Any:
    return load_as(folder, *_NAMES, precision=precision)


def load_as(folder: str | PathLike[str], *kinds: type, precision: Any = "auto") -> Any:
    """Refuses a system of another kind."""
    use_compilation_cache()
    opened = ModelFolder.open(locate(folder), lazy=True)
    config = opened.config
    kind: Any = Codec if config.cyclecodec else FlashTts if config.flashtts else StreamingModel
    if not issubclass(kind, kinds):
        wanted = " or ".join(name for each, name in _NAMES.items() if issubclass(each, kinds))
        raise UserError(f"{folder}: holds no {wanted} model")
    if precision == "auto":
        return kind(opened, str(folder))
    if kind is Codec:
        raise UserError(f"{folder}: a codec takes no precision")
    return kind(opened, str(folder), precision)
