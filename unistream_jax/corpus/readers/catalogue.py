"""Turns a corpus of any size into lists of work, in constant memory."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from typing import Any

from unistream_jax.audio.recording import Recording
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.corpus.readers.audio_index import ParquetCell
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.repeats import Origin, Repeats
from unistream_jax.corpus.readers.splits import Validation
from unistream_jax.data.utterance import Problem, Utterance, Word
from unistream_jax.errors import UserError
from unistream_jax.locations import locate

Listed = dict[str, Any]  # An utterance or a problem, as JSON.
_SPLIT_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


def catalogue(
    items: Iterable[Utterance | Problem], validation: Validation
) -> Iterator[list[Listed]]:
    """A list for each file to decode, with its segments in order of time and their splits."""
    repeats, settled = Repeats(), DiskTable()
    for number, (first, entry, origin) in enumerate(_by_file(items, repeats).values()):
        candidate = None
        try:
            if origin:
                if not (entry := repeats.settle(entry, Origin(*origin))):
                    continue
                validation.note(candidate := repeats.candidate(entry, Origin(*origin)))
        except UserError as error:
            entry = _listed(Problem(f"{entry['id']}: {error}"))
        settled.add((number,), [first, entry, candidate])
    for _, group in itertools.groupby(settled.values(), lambda each: each[0]):
        listing, recording = [], None
        for _, entry, candidate in group:
            if candidate:
                # With no speaker named, only a recording's own segments share a voice for sure.
                recording = recording or entry["id"].lower()
                entry["speaker"] = entry["speaker"] or recording
                entry["split"] = validation.split(*candidate)
            listing.append(entry)
        yield listing


def _by_file(items: Iterable[Utterance | Problem], repeats: Repeats) -> DiskTable:
    ordered, recordings = DiskTable(), DiskTable()
    for number, item in enumerate(items):
        if isinstance(item, Utterance) and not _SPLIT_NAME.fullmatch(item.split or "train"):
            item = Problem(f"{item.id}: a split's name holds only a-z, 0-9, '-', '_' and '.'")
        first, start, entry, origin = number, 0, _listed(item), None
        if isinstance(item, Utterance):
            origin = repeats.note(item)
            if item.span:
                recordings.add(repr(item.audio), number)
                first, start = recordings.get(repr(item.audio)), round(item.span[0] * SAMPLE_RATE)
        ordered.add((first, start, number), [first, entry, origin])
    return ordered


def _listed(item: Utterance | Problem) -> Listed:
    if isinstance(item, Problem):
        return {"problem": item.message}
    audio = Recording(item.audio) if isinstance(item.audio, os.PathLike) else item.audio
    assert isinstance(audio, Recording)
    cell = [audio.column, audio.row] if isinstance(audio, ParquetCell) else []
    return {name: value for name, value in vars(item).items() if name != "manifest"} | {
        "audio": [str(audio.path), audio.member, audio.channel, *cell],
        "words": item.words and [astuple(word) for word in item.words],
    }


def unlisted(entry: Listed) -> Utterance | Problem:
    if "problem" in entry:
        return Problem(entry["problem"])
    path, member, channel, *cell = entry["audio"]
    audio = Recording(locate(path), member, channel)
    if cell:
        audio = ParquetCell(audio.path, member, channel, column=cell[0], row=cell[1])
    words = None if entry["words"] is None else tuple(Word(*word) for word in entry["words"])
    return replace(Utterance(**entry), audio=audio, words=words, guessed=tuple(entry["guessed"]))
