"""Checks what callers pass to a model: audio, voice prompts and numbers."""

import numbers
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.resample import MAX_CHANNELS, resample
from unistream_jax.audio.timebase import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Samples
from unistream_jax.audio.voice_activity import speech_pieces
from unistream_jax.errors import UserError
from unistream_jax.locations import locate

Audio = str | PathLike[str] | tuple[ArrayLike, int] | tuple[int, ArrayLike] | Mapping[str, Any]
Voice = Audio
MIN_SECONDS, MAX_SECONDS = 0.3, 3600  # These bound a voice prompt's recording.
_SILENT_PEAK = 1e-3


def audio_source(audio: Audio, name: str) -> Path | tuple[np.ndarray, int]:
    """Returns a file, or samples and their rate. A mapping is a Hugging Face `Audio` value."""
    if isinstance(audio, str | PathLike):
        return locate(audio)
    if (pair := _pair(audio)) is None:
        wanted = "an audio file's name or a pair (samples, rate)"
        raise UserError(f"{name} must be {wanted}, not {_described(audio)}")
    return whole_clip(*pair)


def whole_clip(samples: Any, rate: Any) -> tuple[np.ndarray, int]:
    """Returns the samples with time as their first axis, and their rate."""
    samples, rate = samples_and_rate(samples, rate)
    return samples.T if has_channels_first(samples) else samples, rate


def has_channels_first(samples: np.ndarray) -> bool:
    """Returns whether the array can only be `[channels, time]`, as torchaudio and librosa give."""
    return samples.ndim == 2 and len(samples) <= MAX_CHANNELS < samples.shape[1]


def samples_and_rate(samples: Any, rate: Any) -> tuple[np.ndarray, int]:
    """Returns an array and its rate from either order, as SciPy and Gradio put the rate first."""
    if rate is None and (pair := _pair(samples)):
        samples, rate = pair
    if _is_number(samples) and not _is_number(rate):
        samples, rate = rate, samples
    if isinstance(samples, bytes | bytearray):
        raise UserError("samples must be an array; for 16-bit PCM, use np.frombuffer(data, '<i2')")
    if samples is None or isinstance(samples, str | PathLike | Mapping):
        raise UserError(f"samples must be an array, not {_described(samples)}")
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError) as error:  # Ragged rows, or a tensor on a GPU.
        raise UserError(f"samples must be an array of numbers ({error})") from None
    return array, whole_number(rate, "the sample rate")


def whole_number(value: Any, name: str) -> int:
    if not (_is_number(value) and value % 1 == 0):
        raise UserError(f"{name} must be a whole number, not {_described(value)}")
    return int(value)


def of_type[T](value: Any, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        raise UserError(f"{name} must be of type {kind.__name__}, not {_described(value)}")
    return value


def _pair(audio: Any) -> tuple[Any, Any] | None:
    if isinstance(audio, Mapping) and {"array", "sampling_rate"} <= audio.keys():
        return audio["array"], audio["sampling_rate"]
    return (audio[0], audio[1]) if isinstance(audio, tuple | list) and len(audio) == 2 else None


def _is_number(value: Any) -> bool:
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    return isinstance(value, numbers.Real)


def _described(value: Any) -> str:
    return repr(value) if value is None or _is_number(value) else type(value).__name__


def voice_prompt(voice: Voice, max_frames: int) -> Samples:
    """Returns a recording's speech without its long pauses, at -25 dBFS, cut to `max_frames`."""
    return prompt_of(*read_voice(voice), max_frames)


def read_voice(voice: Voice) -> tuple[Samples, str]:
    """Returns the whole recording, and its name in messages."""
    if isinstance(source := audio_source(voice, "a voice"), tuple):
        return resample(*source), "the voice prompt"
    from unistream_jax.audio.files import read_audio  # Late: arrays need no decoder.

    return read_audio(source, MAX_SECONDS), str(source)


def prompt_of(samples: Samples, origin: str, max_frames: int) -> Samples:
    """Returns the voice prompt in a recording that has been read already."""
    pieces = speech_pieces(samples, max_frames / FRAME_RATE)
    if not pieces and np.abs(samples).max(initial=0) < _SILENT_PEAK:
        raise UserError(f"{origin}: is silent, so it cannot serve as a voice")
    if sum(map(len, pieces)) < MIN_SECONDS * SAMPLE_RATE:
        raise UserError(f"{origin}: has under {MIN_SECONDS} s of speech, too little for a voice")
    return normalize_loudness(np.concatenate(pieces))[: max_frames * FRAME_SAMPLES]
