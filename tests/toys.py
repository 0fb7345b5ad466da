"""Small tokenizers and random weights, for the tests of every system."""

import jax
import numpy as np

from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.text.tokenizer import TextTokenizer

TEXT = TextTokenizer.train(["do", "re", "mi", "fa"], 280)
SPECTRAL = SpectralConfig(
    vae_width=16,
    decoder_blocks=1,
    fine_width=8,
    fine_blocks=1,
    coarse_width=16,
    coarse_blocks=1,
    phase_rounds=2,
)


def random_weights(init, seed=0):
    """Every weight random: the real initialisation zeroes whole branches, which hides errors."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        noise = rng.normal(size=leaf.shape)
        if jax.tree_util.keystr(path, simple=True).endswith("scale"):
            return np.asarray(1 + 0.2 * noise, np.float32)
        return np.asarray(noise * (leaf.shape[-2] ** -0.5 if leaf.ndim > 1 else 0.2), np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(init, jax.random.key(0)))
