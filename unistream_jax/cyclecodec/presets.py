"""The paper's codec, and one that trains on a laptop."""

from unistream_jax.cyclecodec import paper
from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.cyclecodec.networks import MelNetworks
from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.transformer import TransformerConfig

PRESETS = {
    "paper": paper.MODEL,
    "small": CodecConfig(
        MelNetworks(),
        code_width=16,
        aggregator=AggregatorConfig(TransformerConfig(4, 64, 2, 2, 96, unroll=True), pool=8),
        crop_frames=96,
    ),
}
"""The sizes `paper`, on waveforms, and `small`, on log-mel frames."""
