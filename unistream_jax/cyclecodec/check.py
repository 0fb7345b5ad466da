"""CycleCodec's part of `unistream check`."""

from collections.abc import Iterator
from dataclasses import replace

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.check import NOISE, Check, Size, random_model, relative_error
from unistream_jax.cyclecodec.config import ModelConfig
from unistream_jax.cyclecodec.networks import WaveformNetworks
from unistream_jax.cyclecodec.presets import PRESETS
from unistream_jax.cyclecodec.session import Codec


def checks(size: Size) -> Iterator[Check]:
    """Yields a check of the decoder in bf16."""
    yield Check("CycleCodec, bf16 against fp32", _decoder_error, 0.05)


def _decoder_error() -> float:
    config = replace(PRESETS["small"], networks=WaveformNetworks(16, (16, 20), (3,)))
    folder = random_model(ModelConfig(config))
    bf16, fp32 = Codec(folder, precision="bfloat16"), Codec(folder, precision="float32")
    encoded = bf16.encode((NOISE, SAMPLE_RATE))
    return relative_error(bf16.decode(encoded), fp32.decode(encoded))
