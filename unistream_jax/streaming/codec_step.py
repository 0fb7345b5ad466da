"""The compiled steps of the codec, each over one window of frames."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from unistream_jax.data.speaker_crops import codec_frames
from unistream_jax.models.cyclecodec.model import Analysis, CycleCodec


@dataclass(frozen=True)
class CodecStep:
    """Equal steps share their compiled code."""

    model: CycleCodec

    @functools.partial(jax.jit, static_argnums=0)
    def encode(
        self, params: PyTree, samples: Float[Array, " samples"], own: Bool[Array, " frames"]
    ) -> tuple[Int[Array, " frames"], Float[Array, " speaker"], Float[Array, ""]]:
        """The codes; and the `own` frames' speaker vectors summed by loudness, with their weight.

        Each vector is of a crop as long as those in training.
        """
        codec, config = self.model.with_params(params), self.model.config
        analysis = codec.analyse(codec_frames(samples[None], config.on_mel))
        loudness = jnp.abs(codec_frames(samples[None], False)).mean(axis=-1) * own

        def crops(x: Array) -> Array:
            padding = [(0, -len(own) % config.crop_frames)] + [(0, 0)] * (x.ndim - 2)
            return jnp.pad(x[0], padding).reshape(-1, config.crop_frames, *x.shape[2:])

        cropped = Analysis(*map(crops, analysis._replace(present=analysis.present & own)))
        weights = crops(loudness).sum(axis=1)
        codes = codec.quantizer(analysis.content).codes[0]
        return codes, weights @ codec.speaker(cropped), weights.sum()

    @functools.partial(jax.jit, static_argnums=0)
    def decode(
        self,
        params: PyTree,
        codes: Int[Array, " frames"],
        count: Int[Array, ""],
        speaker: Float[Array, " speaker"],
    ) -> Float[Array, "frames values"]:
        codec, present = self.model.with_params(params), jnp.arange(len(codes)) < count
        return codec.decode(codec.quantizer.codebook[codes[None]], speaker[None], present[None])[0]
