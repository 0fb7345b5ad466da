"""The model folder: a JSON config, safetensors and a tokenizer file. Nothing is unpickled."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from unistream_jax import schema
from unistream_jax.audio.mel import MEL_BINS, MELS_PER_FRAME
from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.tts_layouts import TtsLayout
from unistream_jax.errors import UserError, first_line
from unistream_jax.folders import FolderFormat, new_folder
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig
from unistream_jax.models.unistream.config import Sampling, UniStreamConfig
from unistream_jax.models.unistream.model import UniStream
from unistream_jax.text.tokenizer import TextTokenizer

FORMAT = FolderFormat("unistream model", "config.json", version=1)


@dataclass(frozen=True)
class ModelConfig:
    """A layout is None for a task that was not trained; `unistream`, for a tokenizer alone."""

    speech_tokenizer: SpectralConfig
    unistream: UniStreamConfig | None = None
    asr: AsrLayout | None = None
    tts: TtsLayout | None = None
    sampling: Sampling = Sampling()

    def init_params(self, key: jax.Array) -> dict[str, PyTree]:
        log_mel = np.zeros((1, MELS_PER_FRAME, MEL_BINS), np.float32)
        params = {"speech_tokenizer": self.speech_tokenizer.module().init(key, log_mel)["params"]}
        if self.unistream:
            params["unistream"] = UniStream(self.unistream).init_params(key)
        return params


@dataclass(frozen=True)
class ModelFolder:
    """`params` has the keys `speech_tokenizer` and `unistream`."""

    config: ModelConfig
    params: dict[str, PyTree]
    text: TextTokenizer

    def save(self, folder: Path) -> None:
        words = self.text.vocabulary
        tensors = flatten_dict(jax.device_get(self.params), sep="/")
        with new_folder(folder) as scratch:
            contiguous = {name: np.asarray(value, order="C") for name, value in tensors.items()}
            safetensors.numpy.save_file(contiguous, scratch / "model.safetensors")
            self.text.save(scratch / "tokenizer.json")
            (scratch / "model.safetensors").chmod((scratch / "tokenizer.json").stat().st_mode)
            FORMAT.write_header(scratch, asdict(self.config) | {"words": words and sorted(words)})

    @classmethod
    def open(cls, folder: Path) -> Self:
        header = FORMAT.read_header(folder)
        origin = str(folder / FORMAT.header)
        words = schema.parse(list[str], header.pop("words", None) or [], origin)
        config = schema.parse(ModelConfig, header, origin)
        text = TextTokenizer.open(folder / "tokenizer.json", words or None)
        expected = jax.eval_shape(lambda: config.init_params(jax.random.key(0)))
        return cls(config, _read_tensors(folder / "model.safetensors", expected), text)


def _read_tensors(path: Path, expected: PyTree) -> PyTree:
    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path}: cannot be read ({first_line(error)})") from None
    wanted = {name: leaf.shape for name, leaf in flatten_dict(expected, sep="/").items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise UserError(
                f"{path}: {name} is {found.get(name, 'missing')}, "
                f"but the config needs it {wanted.get(name, 'absent')}"
            )
    return unflatten_dict(tensors, sep="/")
