"""The paper's codec, and one that trains on a laptop."""

from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.models.cyclecodec.log_mel import MelNetworks
from unistream_jax.models.cyclecodec.model import CodecConfig

PRESETS = {
    "paper": CodecConfig(),
    "small": CodecConfig(
        MelNetworks(),
        code_width=16,
        aggregator=AggregatorConfig(TransformerConfig(4, 64, 2, 2, 96, unroll=True), pool=8),
        crop_frames=96,
    ),
}
