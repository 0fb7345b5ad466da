"""Tells when the files that a data set is made from have changed."""

import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import list_files
from unistream_jax.corpus.readers.formats import read_corpus
from unistream_jax.data.utterance import Problem
from unistream_jax.errors import UserError
from unistream_jax.locations import is_remote, locate

# A job takes the fingerprint at each start, so its cost must not grow with the corpus.
_LOCAL_ITEMS, _REMOTE_ITEMS = 100_000, 1_000
_WHOLE_BYTES, _SAMPLE_BYTES = 1 << 30, 4096


def file_version(name: str) -> list[int]:
    """Returns numbers that change whenever the file is written, or none if it is missing."""
    try:
        found = locate(name).stat()
    except OSError:
        return []
    # Copying and unpacking can keep the time of modification, but not that of the status change.
    return [found.st_size, found.st_mtime_ns, getattr(found, "st_ctime_ns", 0)]


def file_versions(name: str) -> list[list[int]]:
    """Returns the version of a file, or of each file below a folder."""
    files = list_files(path, "") if (path := locate(name)).is_dir() else [path]
    return [file_version(str(file)) for file in files]


def source_fingerprint(
    sources: Sequence[Path], corpus_format: str | None, subset: str | None
) -> str:
    """Returns a hash of each source's first utterances, their audio, and the whole manifest.

    On a disk it goes by content, so a copy of the corpus has the same fingerprint.
    """
    digest = hashlib.sha256()
    for source in sources:
        contents, previous, has_audio = _Contents(), None, False
        digest.update(contents.of(source) if source.is_file() else b"")
        limit = _REMOTE_ITEMS if is_remote(source) else _LOCAL_ITEMS
        for item in itertools.islice(read_corpus([source], corpus_format, subset), limit):
            if isinstance(item, Problem):  # Its message has a path, which a copy changes.
                continue
            words = [astuple(word) for word in item.words or ()]
            given = item.id, item.speaker, item.text, words, item.language, item.span, item.duration
            digest.update(
                json.dumps([given, item.split, getattr(item.audio, "channel", None)]).encode()
            )
            path = item.audio.path if isinstance(item.audio, Recording) else item.location
            if path != previous:
                digest.update(content := contents.of(path))
                previous, has_audio = path, has_audio or bool(content)
        if not has_audio:
            raise UserError(f"{source}: none of its audio files is there")
    return digest.hexdigest()


class _Contents:
    """Hashes files whole until a budget is spent, and from then on by three samples each."""

    def __init__(self) -> None:
        self._budget = _WHOLE_BYTES

    def of(self, path: Path) -> bytes:
        """Returns what identifies a file's content, or nothing for a missing file."""
        if not (version := file_version(str(path))):
            return b""
        if is_remote(path) or not path.is_file():
            return json.dumps(version).encode()
        size = version[0]
        with path.open("rb") as file:
            if size <= self._budget:
                self._budget -= size
                return hashlib.file_digest(file, "sha256").digest()
            starts = 0, size // 2, max(size - _SAMPLE_BYTES, 0)
            samples = (os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
            return b"%d" % size + b"".join(samples)
