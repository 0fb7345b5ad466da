"""A loaded CycleCodec, which encodes, decodes and converts audio of any length."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from os import PathLike

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from unistream_jax.audio.loudness import speech_gain, speech_level
from unistream_jax.audio.mel import HOP
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples, in_pieces
from unistream_jax.compilation import compilation_cache
from unistream_jax.cyclecodec.config import ModelConfig
from unistream_jax.cyclecodec.model import CycleCodec
from unistream_jax.cyclecodec.networks import MelNetworks
from unistream_jax.data.speaker_crops import codec_frames
from unistream_jax.errors import UserError
from unistream_jax.layers.execution import compute_dtype, on_device
from unistream_jax.layers.hifigan import HiddenStates
from unistream_jax.locations import is_remote
from unistream_jax.registry import register_system
from unistream_jax.serving.arguments import Audio, Voice, audio_source, of_type, voice_prompt
from unistream_jax.serving.mel_player import MelPlayer
from unistream_jax.serving.model import CodecModel
from unistream_jax.speech.vocoder import Vocoder
from unistream_jax.weights.code_file import MAX_SECONDS, Encoded
from unistream_jax.weights.model_folder import ModelFolder

_SHORTEST_WINDOW, _WINDOW = 256, 2048  # In frames. Each power of 2 between them compiles once.
_PLAYED_FRAMES = 50
_VOICE_FRAMES = 450  # A minute.


@functools.partial(jax.jit, static_argnums=0)
def _encode(
    model: CycleCodec, params: PyTree, hops: Float[Array, "hops hop"], own: Bool[Array, " frames"]
) -> tuple[Int[Array, " frames"], Float[Array, " speaker"], Float[Array, ""]]:
    """Returns the codes, the `own` frames' speaker vectors summed by loudness, and their weight.

    Each vector is of a crop as long as those in training.
    """
    codec, config, samples = model.with_params(params), model.config, hops.reshape(1, -1)
    analysis = codec.analyse(codec_frames(samples, config.on_mel))
    loudness = jnp.abs(codec_frames(samples, False)).mean(axis=-1) * own

    def crops(x: Array) -> Array:
        padding = [(0, -len(own) % config.crop_frames)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x[0], padding).reshape(-1, config.crop_frames, *x.shape[2:])

    speakers = codec.aggregator(crops(analysis.speaker_features), crops(analysis.mask & own))
    weights = crops(loudness).sum(axis=1)
    return codec.quantizer(analysis.content).codes[0], weights @ speakers, weights.sum()


@functools.partial(jax.jit, static_argnums=0)
def _hidden_states(model: CycleCodec, params: PyTree, hops: Array) -> HiddenStates:
    frames = codec_frames(hops.reshape(1, -1), model.config.on_mel)
    return model.with_params(params).analyse(frames).hidden_states


@functools.partial(jax.jit, static_argnums=0)
def _decode(
    model: CycleCodec, params: PyTree, codes: Int[Array, " frames"], count: int, speaker: Array
) -> Float[Array, "frames values"]:
    codec, mask = model.with_params(params), jnp.arange(len(codes)) < count
    return codec.decode(codec.quantizer.codebook[codes[None]], speaker[None], mask[None])[0]


@register_system("cyclecodec")
class Codec(CodecModel):
    """A loaded CycleCodec.

    Long audio goes through in windows that overlap by the receptive field, so no join shows.

    Attributes:
        config: Its `ModelConfig`.
    """

    title = "CycleCodec"

    def __init__(
        self, folder: ModelFolder, name: str = "this model", precision: str = "auto"
    ) -> None:
        super().__init__(folder, name, precision)
        if precision not in (known := ("auto", "float32", "bfloat16")):
            raise UserError(f"{name}: a codec takes no precision '{precision}', but one of {known}")
        self.config = folder.config(ModelConfig, name)
        self._model = CycleCodec(codec := self.config.cyclecodec, compute_dtype(precision))
        self._params = on_device({n: folder.params[n] for n, x in vars(self.config).items() if x})
        codebook = np.asarray(folder.params["cyclecodec"]["quantizer"]["codebook"])
        self._codebook = hashlib.sha256(codebook.tobytes()).digest()[:8]
        self.codebook_size, self._context = codec.codes, codec.networks.context
        self._window = max(_WINDOW, 1 << (4 * self._context).bit_length())

    @compilation_cache()
    def encode(self, audio: Audio) -> Encoded:
        """Returns the codes and the speaker vector of a recording.

        Args:
            audio: A file or `(samples, rate)`. A file is read twice, and is never held whole.
        """
        source, codes, weight = _Source(audio), [], 0.0
        total = np.zeros(self._model.config.aggregator.features)
        for hops, _, own in self._windows(source.hops(self._window), margin=2):
            mask = np.zeros(len(hops) - 2, bool)
            mask[own] = True
            found, summed, loudness = _encode(self._model, self._params["cyclecodec"], hops, mask)
            codes.append(np.asarray(found, np.uint16)[own])
            total, weight = total + np.asarray(summed), weight + float(loudness)
        speaker, bits = (total / (weight or 1)).astype("f"), (self.codebook_size - 1).bit_length()
        whole = np.concatenate(codes)[: -(-source.samples // HOP)]
        return Encoded(whole, speaker, source.samples, source.level, bits, self._codebook)

    @compilation_cache()
    def hidden_states(self, audio: Audio) -> list[Float[np.ndarray, "1 length width"]]:
        """Returns each encoder layer's output for a recording, as a batch of one.

        They match a custom loss's `forward.hidden_states["encoder"]`, so that
        `codec.heads[name](states[-1])` reads a custom head. The last has a step for each code.
        """
        source, windows = _Source(audio), []
        for hops, _, own in self._windows(source.hops(self._window), margin=2):
            states = _hidden_states(self._model, self._params["cyclecodec"], hops)
            # A waveform encoder's early layers have many steps for each frame.
            by_frame = (np.asarray(x).reshape(len(hops) - 2, -1, x.shape[-1]) for x in states)
            windows.append([x[own] for x in by_frame])
        layers = (np.concatenate(x) for x in zip(*windows, strict=True))
        return [x[: -(-source.samples // HOP)].reshape(1, -1, x.shape[-1]) for x in layers]

    def speaker(self, voice: Voice) -> Float[np.ndarray, " speaker"]:
        """Returns the speaker vector of a recording's first minute of speech."""
        return self.encode((voice_prompt(voice, _VOICE_FRAMES), SAMPLE_RATE)).speaker

    def decode_pieces(self, encoded: Encoded) -> Iterator[Samples]:
        """Yields the result of `decode` in pieces, in constant memory."""
        if of_type(encoded, Encoded, "what is decoded").codebook != self._codebook:
            raise UserError(f"the codes were made by another model than {self.name}")
        left, size, codes = encoded.samples, self.codebook_size, encoded.codes
        features = self._model.config.aggregator.features
        if encoded.speaker.shape != (features,) or not np.isfinite(encoded.speaker).all():
            raise UserError(f"a speaker vector must be {features} finite numbers")
        if len(codes) != -(-left // HOP) or not np.isin(codes, range(size)).all():
            raise UserError(f"needs a code below {size} for every {HOP} samples")
        gain = 1 / speech_gain(encoded.level) if encoded.level else 0
        for piece in self._audio(self._frames(encoded)):
            yield np.clip(piece[:left] * gain, -1, 1)
            left = max(left - len(piece), 0)

    def _frames(self, encoded: Encoded) -> Iterator[Float[np.ndarray, "frames values"]]:
        params = self._params["cyclecodec"]
        for codes, count, own in self._windows([encoded.codes.astype(np.int32)]):
            with compilation_cache():
                frames = _decode(self._model, params, codes, count, encoded.speaker)
            yield np.asarray(frames)[own]

    def _audio(self, frames: Iterable[Float[np.ndarray, "frames values"]]) -> Iterator[Samples]:
        if not isinstance(networks := self._model.config.networks, MelNetworks):
            yield from map(np.ravel, frames)
            return
        if self.config.vocoder:
            vocoder = Vocoder(self.config.vocoder, self._model.dtype)
            player = MelPlayer.by_vocoder(vocoder, self._params["vocoder"], _PLAYED_FRAMES)
        else:
            player = MelPlayer.by_phase(networks.phase_rounds, _PLAYED_FRAMES)
        yield from map(player.feed, frames)
        yield player.close()

    def _windows(
        self, blocks: Iterable[np.ndarray], margin: int = 0
    ) -> Iterator[tuple[np.ndarray, int, slice]]:
        """Yields padded windows, with each one's frame count and the slice of results to keep.

        A window has `margin` more steps than frames.
        """
        pieces = in_pieces(blocks, self._window + margin, 2 * self._context + margin)
        for index, piece in enumerate(pieces):
            first, count = self._context if index else 0, len(piece) - margin
            size = max(_SHORTEST_WINDOW, 1 << (count - 1).bit_length())
            padded = np.pad(piece, [(0, size - count)] + [(0, 0)] * (piece.ndim - 1))
            yield padded, count, slice(first, count - self._context * (count == self._window))


def load(folder: str | PathLike[str], precision: str = "auto") -> Codec:
    """Opens a CycleCodec model folder.

    Args:
        folder: A local folder or a `gs://` path.
        precision: The type to compute in: `auto`, `float32` or `bfloat16`.
    """
    return Codec.load(folder, precision)


class _Source:
    """Audio that is read twice: for its level, and then as hops at the standard level."""

    def __init__(self, audio: Audio) -> None:
        self._blocks = _reader(audio)
        self.level, self.samples = speech_level(self._blocks()), 0

    def hops(self, count: int) -> Iterator[Float[np.ndarray, "hops hop"]]:
        """Yields about `count` hops at a time, and counts their samples in `samples`."""
        yield np.zeros((1, HOP), np.float32)
        for piece in in_pieces(self._blocks(), count * HOP):
            self.samples += len(piece)
            yield np.pad(piece * speech_gain(self.level), (0, -len(piece) % HOP)).reshape(-1, HOP)
        yield np.zeros((2, HOP), np.float32)  # The last samples reach into one more mel frame.


def _reader(audio: Audio) -> Callable[[], Iterable[Samples]]:
    if not isinstance(source := audio_source(audio, "audio"), tuple):
        from unistream_jax.audio.files import stream_audio  # Late: arrays need no decoder.

        if not is_remote(source) and source.is_fifo():
            raise UserError(f"{source}: is a pipe, which cannot be read twice; save it as a file")
        return lambda: stream_audio(source, MAX_SECONDS)
    if not 0 < len(samples := resample(*source)) <= MAX_SECONDS * SAMPLE_RATE:
        raise UserError(f"the audio must hold samples, and at most {MAX_SECONDS // 3600} hours")
    return lambda: [samples]
