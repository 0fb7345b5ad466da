"""The hyperparameters of CycleCodec's paper, which `recipes.paper_codec` turns into stages.

The paper follows TiCodec's recipe, and gives neither step counts nor the weights of its own four
losses. Those are this project's.
"""

from dataclasses import replace
from typing import Any

from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.cyclecodec.networks import WaveformNetworks
from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.train.config import gan_training

# The discriminators are `WaveformDiscriminators()`, which are TiCodec's.
MODEL = CodecConfig(
    WaveformNetworks(width=512, strides=(8, 5, 4, 2), block_taps=(3, 7, 11), dilations=(1, 3, 5)),
    codes=256,
    code_width=512,
    aggregator=AggregatorConfig(TransformerConfig(4, 256, 4, 4, 1024), queries=8, features=128),
    crop_frames=50,
)
LARGE_CODEBOOK = 1024  # For the ablations.

# These are every stage's default weights. Other terms, such as `adversarial`, have weight 1.
TICODEC_WEIGHTS = {"mel": 45.0, "feature_matching": 2.0, "vq": 10.0, "consistency": 5.0}
CODEC_WEIGHTS = TICODEC_WEIGHTS | {"contrast": 1.0}
CYCLE_WEIGHTS = {"content_swap": 10.0, "speaker_swap": 5.0, "cycle_mel": 15.0}

BATCH_SIZE = 20
EPOCH_STEPS = 17_700  # LibriTTS has 354,780 utterances.
_INTERVALS: dict[str, Any] = {"validate_every": 5000, "checkpoint_every": 2000}
CODEC_TRAINING = replace(gan_training(30 * EPOCH_STEPS, 2e-4, EPOCH_STEPS), **_INTERVALS)
CYCLE_TRAINING = replace(gan_training(5 * EPOCH_STEPS, 1e-4, EPOCH_STEPS), **_INTERVALS)
