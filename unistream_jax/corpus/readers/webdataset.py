"""Reads tar archives, such as WebDataset's, in which `<key>.wav` goes with `<key>.txt` or JSON."""

import functools
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import is_audio, list_files
from unistream_jax.corpus.readers.manifests import (
    TEXT,
    Row,
    as_row,
    column_name,
    first_value,
    read_each,
    row_utterance,
)
from unistream_jax.corpus.readers.text_files import MAX_LINE_CHARACTERS, decoded, each, json_object
from unistream_jax.data.utterance import Items, Problem, Utterance
from unistream_jax.errors import UserError, first_line

_FIELDS = (*TEXT, "lab", "json", "speaker", "speakerid", "spk", "spkid", "language", "lang")
_Sample = dict[str, Recording]  # By the rest of the name, after the key.


def read_webdataset(source: Path) -> Items:
    paths = list_files(source, ".tar", ".tar.gz", ".tgz") if source.is_dir() else [source]
    return read_each(source, paths, tar_utterances)


def tar_utterances(path: Path) -> Items:
    """A key ends at the first dot of a file's name, unless that would join two recordings."""
    samples = defaultdict[str, _Sample](dict)
    try:
        for found in tar_members(path):
            name = PurePosixPath(found.member[0] if found.member else "")
            key, dot, rest = name.name.partition(".")
            samples[str(name.parent / key)][dot + rest] = found
    except UserError as error:
        if not samples:
            raise
        yield Problem(str(error))

    def utterances(key: str) -> Iterator[Utterance]:
        sample = samples[key]
        audio = [rest for rest in sample if is_audio(key + rest)]
        if not audio and key.lower().rpartition("/")[2] not in ("readme", "license"):
            raise UserError("needs both its audio and its transcript")
        stems = [rest.rpartition(".")[0] for rest in audio]
        for rest, stem in zip(audio, stems, strict=True):
            own = {x: found for x, found in sample.items() if x.startswith(f"{stem}.")}
            shared = {x: found for x, found in sample.items() if x.count(".") == 1}
            row = _row(archive, sample if len(audio) == 1 else shared | own)
            yield row_utterance(row, sample[rest], key + (rest if stems.count(stem) > 1 else stem))

    with path.open("rb") as archive:
        yield from each(((f"{path}:{key}", key) for key in samples), utterances)


def _row(archive: BinaryIO, sample: _Sample) -> Row:
    """Returns the JSON's fields, and a field for each other text file, such as `.txt` or `.spk`."""
    described: Row = {}
    row: Row = {}
    for rest, found in sample.items():
        names = [name for name in map(column_name, rest.split(".")) if name in _FIELDS]
        if not names or not found.member or is_audio(found.member[0]):
            continue
        if found.member[2] > MAX_LINE_CHARACTERS:
            raise UserError(f"its {rest} is over the limit of 64 MB")
        archive.seek(found.member[1])
        content = decoded(archive.read(found.member[2]))
        if names[-1] == "json":
            fields = json_object(content)
            described |= as_row({key: fields[key] for key in fields if key != "_id"})
        else:
            row["txt" if names[0] == "lab" else names[0]] = " ".join(content.split())
    return described | row | ({"text": text} if (text := first_value(row, TEXT)) else {})


def tar_members(path: Path) -> Iterator[Recording]:
    """Yields where each file lies in the archive. Nothing is extracted."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.isfile() and not Path(member.name).name.startswith("."):
                    yield Recording(path, (member.name, member.offset_data, member.size))
            if archive.offset >= path.stat().st_size:  # A whole one ends in blocks of zeros.
                raise tarfile.ReadError("unexpected end of data")
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"{path}: is no whole, uncompressed tar ({first_line(error)})") from None


def archive_finder() -> Callable[[Path, str], Recording]:
    """Returns a function that finds audio by its stem in a tar. It keeps the listings of a few."""

    @functools.lru_cache(64)
    def audio_in(archive: Path) -> dict[str, Recording]:
        members = ((Path(x.member[0]), x) for x in tar_members(archive) if x.member)
        return {name.stem: member for name, member in members if is_audio(name)}

    def find(archive: Path, stem: str) -> Recording:
        if stem not in audio_in(archive):
            raise UserError(f"{archive} holds no audio named {stem}")
        return audio_in(archive)[stem]

    return find
