"""A loaded CycleCodec, which encodes, decodes and converts audio of any length."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from unistream_jax.audio.loudness import speech_gain, speech_level
from unistream_jax.audio.mel import HOP
from unistream_jax.audio.pieces import in_pieces
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.cyclecodec.model import Analysis, CycleCodec
from unistream_jax.cyclecodec.networks import MelNetworks
from unistream_jax.data.speaker_crops import codec_frames
from unistream_jax.errors import UserError
from unistream_jax.layers.execution import compute_dtype, on_device
from unistream_jax.locations import is_remote
from unistream_jax.serving.arguments import Audio, Voice, audio_source, of_type, voice_prompt
from unistream_jax.serving.mel_player import MelPlayer
from unistream_jax.speech.vocoder import Vocoder
from unistream_jax.weights.code_file import MAX_SECONDS, Encoded
from unistream_jax.weights.model_folder import ModelFolder, loaded_fingerprint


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


_SHORTEST_WINDOW, _WINDOW = 256, 2048  # In frames. Each power of 2 between them compiles once.
_PLAYED_FRAMES = 50
_VOICE_FRAMES = 450  # A minute.


class Codec:
    """Long audio goes through in windows that overlap by all that a frame depends on."""

    def __init__(
        self, folder: ModelFolder, name: str = "this model", dtype: DTypeLike | None = None
    ) -> None:
        assert folder.config.cyclecodec is not None
        self.config, self.name = folder.config.cyclecodec, name
        self._step = CodecStep(CycleCodec(self.config, dtype or compute_dtype()))
        weights = jax.tree.map(np.asarray, folder.params["cyclecodec"])
        self._codebook = hashlib.sha256(weights["quantizer"]["codebook"].tobytes()).digest()[:8]
        self._params = jax.device_put(weights)
        self._vocoder = None
        if folder.config.vocoder:
            vocoder = Vocoder(folder.config.vocoder, self._step.model.dtype)
            self._vocoder = vocoder, on_device(folder.params["vocoder"])
        self._context = self.config.networks.context
        self._window = max(_WINDOW, 1 << (4 * self._context).bit_length())

    @functools.cached_property
    def fingerprint(self) -> str:
        return loaded_fingerprint(self.config, [self._params, self._vocoder and self._vocoder[1]])

    def encode(self, audio: Audio) -> Encoded:
        """A file is read twice, first for its level, and is never held whole."""
        blocks = _reader(audio)
        level, samples = speech_level(blocks()), 0

        def hops() -> Iterator[Float[np.ndarray, "frames hop"]]:
            nonlocal samples
            yield np.zeros((1, HOP), np.float32)
            for piece in in_pieces(blocks(), self._window * HOP):
                samples += len(piece)
                yield np.pad(piece * speech_gain(level), (0, -len(piece) % HOP)).reshape(-1, HOP)
            yield np.zeros((2, HOP), np.float32)  # The last samples reach into one more mel frame.

        codes, total, weight = [], np.zeros(self.config.aggregator.features), 0.0
        for window, _, own in self._windows(hops(), margin=2):
            mask = np.zeros(len(window) - 2, bool)
            mask[own] = True
            found, summed, loudness = self._step.encode(self._params, window.ravel(), mask)
            codes.append(np.asarray(found, np.uint16)[own])
            total, weight = total + np.asarray(summed), weight + float(loudness)
        speaker, frames = (total / (weight or 1)).astype(np.float32), -(-samples // HOP)
        bits = (self.config.codes - 1).bit_length()
        return Encoded(
            np.concatenate(codes)[:frames], speaker, samples, level, bits, self._codebook
        )

    def speaker(self, voice: Voice) -> Float[np.ndarray, " speaker"]:
        """The speaker vector of a recording's first minute of speech."""
        return self.encode((voice_prompt(voice, _VOICE_FRAMES), SAMPLE_RATE)).speaker

    def decode(self, encoded: Encoded) -> Samples:
        """24 kHz audio, as long as the encoded audio and at its level."""
        return np.concatenate(list(self.decode_pieces(encoded)))

    def decode_pieces(self, encoded: Encoded) -> Iterator[Samples]:
        """`decode` in constant memory."""
        if of_type(encoded, Encoded, "what is decoded").codebook != self._codebook:
            raise UserError(f"the codes were made by another model than {self.name}")
        left, features = encoded.samples, self.config.aggregator.features
        if encoded.speaker.shape != (features,) or not np.isfinite(encoded.speaker).all():
            raise UserError(f"a speaker vector must be {features} finite numbers")
        if (
            len(encoded.codes) != -(-left // HOP)
            or not np.isin(encoded.codes, range(self.config.codes)).all()
        ):
            raise UserError(f"needs a code below {self.config.codes} for every {HOP} samples")
        gain = 1 / speech_gain(encoded.level) if encoded.level else 0
        for piece in self._audio(self._frames(encoded)):
            yield np.clip(piece[:left] * gain, -1, 1)
            left = max(left - len(piece), 0)

    def convert(self, audio: Audio, voice: Voice) -> Samples:
        """The words and timing of `audio`, in the voice of another recording."""
        return self.decode(self.revoiced(audio, voice))

    def revoiced(self, audio: Audio, voice: Voice) -> Encoded:
        speaker = self.speaker(voice)  # First, so that a bad voice is refused at once.
        return self.encode(audio).with_speaker(speaker)

    def _frames(self, encoded: Encoded) -> Iterator[Float[np.ndarray, "frames values"]]:
        for codes, count, own in self._windows([encoded.codes.astype(np.int32)]):
            yield np.asarray(self._step.decode(self._params, codes, count, encoded.speaker))[own]

    def _audio(self, frames: Iterable[Float[np.ndarray, "frames values"]]) -> Iterator[Samples]:
        if not isinstance(self.config.networks, MelNetworks):
            yield from map(np.ravel, frames)
            return
        if self._vocoder:
            player = MelPlayer.by_vocoder(*self._vocoder, _PLAYED_FRAMES)
        else:
            player = MelPlayer.by_phase(self.config.networks.phase_rounds, _PLAYED_FRAMES)
        yield from map(player.feed, frames)
        yield player.close()

    def _windows(
        self, blocks: Iterable[np.ndarray], margin: int = 0
    ) -> Iterator[tuple[np.ndarray, int, slice]]:
        """Padded windows, the frames in each, and those whose results it gives.

        A window has `margin` more steps than frames.
        """
        pieces = in_pieces(blocks, self._window + margin, 2 * self._context + margin)
        for first, piece in zip(
            itertools.chain([0], itertools.repeat(self._context)), pieces, strict=False
        ):
            count = len(piece) - margin
            size = max(_SHORTEST_WINDOW, 1 << (count - 1).bit_length())
            padded = np.pad(piece, [(0, size - count)] + [(0, 0)] * (piece.ndim - 1))
            yield padded, count, slice(first, count - self._context * (count == self._window))


def _reader(audio: Audio) -> Callable[[], Iterable[Samples]]:
    if not isinstance(source := audio_source(audio, "audio"), tuple):
        from unistream_jax.audio.files import stream_audio  # Late: arrays need no decoder.

        if not is_remote(source) and source.is_fifo():
            raise UserError(f"{source}: is a pipe, which cannot be read twice; save it as a file")
        return lambda: stream_audio(source, MAX_SECONDS)
    if not 0 < len(samples := resample(*source)) <= MAX_SECONDS * SAMPLE_RATE:
        raise UserError(f"the audio must hold samples, and at most {MAX_SECONDS // 3600} hours")
    return lambda: [samples]
