"""Named model sizes: `0.5b` is that of `paper.py`, and `small` and `toy` train on a laptop."""

from typing import NamedTuple

from unistream_jax.flashtts.semantic_tokenizer import SemanticConfig
from unistream_jax.flashtts.token_to_mel import TokenToMelConfig
from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.transformer import TransformerConfig


class Preset(NamedTuple):
    """The architectures of a model's three networks."""

    tokenizer: SemanticConfig
    backbone: TransformerConfig
    token_to_mel: TokenToMelConfig


def _speaker(layers: int, width: int) -> AggregatorConfig:
    transformer = TransformerConfig(layers, width, 2, 2, 2 * width, unroll=True)
    return AggregatorConfig(transformer, features=32, pool=6)


PRESETS = {
    "0.5b": Preset(SemanticConfig(), TransformerConfig(24, 896, 14, 2, 4864), TokenToMelConfig()),
    "small": Preset(
        SemanticConfig(128, 3, 6, _speaker(1, 48), voice_tokens=150),
        TransformerConfig(4, 128, 4, 2, 256, rope_base=1e3, unroll=True),
        TokenToMelConfig(4, 128, 4, 32, 256, 128, 32, (1, 3), frames_per_position=3),
    ),
    "toy": Preset(
        SemanticConfig(32, 1, 4, _speaker(1, 16), voice_tokens=50),
        TransformerConfig(2, 64, 4, 2, 96, rope_base=1e3),
        TokenToMelConfig(2, 48, 2, 16, 64, 16, 16, (1,), frames_per_position=3),
    ),
}
