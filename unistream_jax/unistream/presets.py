"""Named architectures. `1.5b` and `7b` have the shapes of VibeVoice's released models."""

from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.unistream.model import HeadConfig, UniStreamConfig

PRESETS = {
    "toy": UniStreamConfig(
        TransformerConfig(2, 64, heads=4, kv_heads=2, hidden=128, rope_base=100.0),
        HeadConfig(64, hidden=128, layers=1, prediction="clean"),
    ).for_text_tokens(300),
    "tiny": UniStreamConfig(
        TransformerConfig(3, 128, heads=4, kv_heads=2, hidden=256, rope_base=100.0, unroll=True),
        HeadConfig(160, hidden=320, layers=2, prediction="clean"),
    ).for_text_tokens(1024),
    "small": UniStreamConfig(
        TransformerConfig(12, 512, heads=8, kv_heads=2, hidden=1536, rope_base=1e4),
        HeadConfig(512, hidden=1536),
    ).for_text_tokens(8192),
    "0.5b": UniStreamConfig(
        TransformerConfig(24, 896, heads=14, kv_heads=2, hidden=4864), HeadConfig(896, hidden=2688)
    ),
    "1.5b": UniStreamConfig(
        TransformerConfig(28, 1536, heads=12, kv_heads=2, hidden=8960),
        HeadConfig(1536, hidden=4608),
    ),
    "7b": UniStreamConfig(
        TransformerConfig(28, 3584, heads=28, kv_heads=4, hidden=18_944),
        HeadConfig(3584, hidden=10_752),
        vocabulary=152_064,
        tied_text_head=False,
    ),
}
"""The architectures `toy`, `tiny`, `small`, `0.5b`, `1.5b` and `7b`."""
