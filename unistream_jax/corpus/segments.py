"""Fetches and decodes a recording, and cuts it into the audio of its utterances."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

from unistream_jax.audio.files import encode_flac, read_audio, stream_audio
from unistream_jax.audio.loudness import audible
from unistream_jax.audio.recording import Recording
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples, excerpts
from unistream_jax.corpus.readers.audio_index import ParquetCell
from unistream_jax.corpus.readers.given_times import fitted
from unistream_jax.corpus.readers.parquet import cell_audio
from unistream_jax.data.utterance import Problem, Utterance
from unistream_jax.errors import UserError
from unistream_jax.locations import is_remote

MAX_UTTERANCE_SECONDS = 600
_END_TOLERANCE_SECONDS = 0.25


class Segment(NamedTuple):
    """An utterance with its audio as it is stored."""

    item: Utterance
    samples: int
    flac: bytes


def segments(audio: Recording, utterances: list[Utterance]) -> list[Segment | Problem]:
    """Returns a result for each utterance. They share `audio`, which is decoded once."""
    results: list[Segment | Problem] = []
    try:
        for item, samples in zip(utterances, _decoded(audio, utterances), strict=False):
            results.append(_segment(*fitted(item, samples)))
    except UserError as error:
        results += unreadable(utterances[len(results) :], error)
    return results


def unreadable(utterances: list[Utterance], error: UserError) -> list[Problem]:
    return [Problem(f"{item.id}: {error}" if item.span else str(error)) for item in utterances]


def origin(item: Utterance) -> str:
    """Returns the name by which messages refer to an utterance."""
    return item.id if item.span else str(item.audio)


def _decoded(audio: Recording, utterances: list[Utterance]) -> Iterator[Samples]:
    if not (given := [item.span for item in utterances if item.span]):
        yield read_audio(audio, MAX_UTTERANCE_SECONDS)
        return
    spans = ((start, min(end or 1e9, start + MAX_UTTERANCE_SECONDS + 1)) for start, end in given)
    in_samples = ((round(a * SAMPLE_RATE), round(b * SAMPLE_RATE)) for a, b in spans)
    yield from excerpts(stream_audio(audio), in_samples)


def _segment(item: Utterance, samples: Samples) -> Segment | Problem:
    seconds, (start, end) = len(samples) / SAMPLE_RATE, item.span or (0, None)
    if seconds > MAX_UTTERANCE_SECONDS:
        return Problem(f"{origin(item)}: longer than the limit of {MAX_UTTERANCE_SECONDS} s")
    if not len(samples) or (end and end - start > seconds + _END_TOLERANCE_SECONDS):
        return Problem(f"{origin(item)}: {item.audio} ends before this segment does")
    if item.words and item.words[-1].end > seconds + _END_TOLERANCE_SECONDS:
        ends = f"the last word ends at {item.words[-1].end:g} s but the audio at {seconds:.2f} s"
        return Problem(f"{origin(item)}: {ends}")
    return Segment(item, len(samples), encode_flac(audible(samples)))


def fetched(audio: Recording) -> Recording:
    """Loads audio that the decoder cannot open by itself: from a bucket, or a Parquet file."""
    if isinstance(audio, ParquetCell):
        audio = cell_audio(audio)
    if audio.content is not None or not is_remote(audio.path):
        return audio
    _, start, size = audio.member or ("", None, 0)  # Of a tar, only the member is requested.
    stop = None if start is None else start + size
    try:
        return replace(audio, content=cast(Any, audio.path).read_bytes(start, stop))
    except FileNotFoundError:
        raise UserError(f"{audio}: no such file") from None
