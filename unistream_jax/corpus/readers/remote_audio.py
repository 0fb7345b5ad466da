"""Fetches audio that the decoder cannot open by itself: from a bucket, or a Parquet file."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import ParquetCell
from unistream_jax.corpus.readers.parquet import cell_audio
from unistream_jax.errors import UserError
from unistream_jax.locations import is_remote


@contextlib.contextmanager
def on_disk(audio: Recording) -> Iterator[Recording]:
    """From a bucket it takes one request, which for a tar's member covers only that member."""
    if isinstance(audio, ParquetCell):
        audio = cell_audio(audio)
    if audio.content is None and is_remote(audio.path):
        _, start, size = audio.member or ("", None, 0)
        stop = None if start is None else start + size
        try:
            audio = replace(audio, content=cast(Any, audio.path).read_bytes(start, stop))
        except FileNotFoundError:
            raise UserError(f"{audio}: no such file") from None
    yield audio
