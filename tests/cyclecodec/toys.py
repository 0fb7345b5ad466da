"""Small codecs with random weights."""

from tests.toys import random_weights
from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.cyclecodec.networks import MelNetworks, WaveformNetworks
from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.weights.model_folder import ModelFolder

AGGREGATOR = AggregatorConfig(TransformerConfig(1, 16, 2, 2, 16), queries=2, features=8, pool=2)
MEL = CodecConfig(MelNetworks("mel", 32, 1, 32, 1, phase_rounds=4), 256, 4, AGGREGATOR, 16)
WAVEFORM = CodecConfig(WaveformNetworks(16, (16, 20), (3,), (1,)), 256, 4, AGGREGATOR, 16)


def folder(config, seed=0):
    params = random_weights(config.init_params, seed)
    params["quantizer"]["codebook"] *= 16
    return ModelFolder({"cyclecodec": config}, {"cyclecodec": params})
