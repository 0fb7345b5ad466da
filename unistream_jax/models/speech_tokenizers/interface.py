"""What Uni-Stream needs from a speech tokenizer."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float


class Latents(NamedTuple):
    acoustic: Float[Array, "batch frames acoustic"]  # The posterior's mean.
    semantic: Float[Array, "batch frames semantic"]


class Decoded(NamedTuple):
    audio: Float[Array, "batch samples"]
    semantic: Float[Array, "batch frames semantic"]  # Of that audio, to feed back.


class SpeechTokenizer(nn.Module):
    """Causal, at 7.5 frames/s. Run its methods with `layers.causal_conv.apply_streaming`."""

    @property
    def latent_noise(self) -> float:
        """A sampled latent is `mean + s * eps`, with `s ~ N(0, latent_noise^2)` per utterance."""
        raise NotImplementedError

    @property
    def delay(self) -> int:
        """Decoded audio comes this many samples late; `remainder` gives them at the end."""
        raise NotImplementedError

    def encode(self, samples: Float[Array, "batch samples"]) -> Latents:
        """`samples` must cover whole frames."""
        raise NotImplementedError

    def acoustic(self, samples: Float[Array, "batch samples"]) -> Float[Array, "batch frames _"]:
        """The acoustic half of `encode`."""
        raise NotImplementedError

    def decode(self, acoustic: Float[Array, "batch frames acoustic"]) -> Decoded:
        raise NotImplementedError

    def remainder(self) -> Float[Array, "batch delay"]:
        raise NotImplementedError
