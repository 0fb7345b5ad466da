"""Reads well-known corpora in the layouts in which they are published."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from unistream_jax import schema
from unistream_jax.audio.files import AUDIO_SUFFIXES
from unistream_jax.corpus.readers.audio_index import (
    by_folder,
    find_audio,
    is_audio,
    list_files,
    listing,
)
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.folder import with_transcripts
from unistream_jax.corpus.readers.given_times import span
from unistream_jax.corpus.readers.manifests import (
    TEXT,
    Row,
    audio_name,
    cells,
    find_layout,
    find_manifests,
    first_value,
    jsonl_utterances,
    manifest_format,
    read_each,
    row_utterance,
    table_rows,
)
from unistream_jax.corpus.readers.split_names import file_split, strictness
from unistream_jax.corpus.readers.text_files import each, json_items, numbered_lines, open_text
from unistream_jax.corpus.readers.webdataset import tar_utterances
from unistream_jax.data.utterance import Items, Problem, Utterance
from unistream_jax.errors import UserError
from unistream_jax.locations import locate

_Entry = tuple[str, str, str]  # The audio file's stem, the speaker and the transcript.
_AN4_FILES = "an4_train.transcription", "an4_test.transcription"
_AN4_LINE = re.compile(r"(?P<text>.*)\((?P<name>\w+-(?P<speaker>\w+)-\w+)\)")
# GigaSpeech's tags and held-out subsets.
_MARKS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_TAG = re.compile(rf"\s*<({'|'.join(_MARKS)}|SIL|NOISE|MUSIC|OTHER)>", re.IGNORECASE)
_HELD_OUT = {"DEV": "validation", "TEST": "test"}


def _read_transcripts(
    root: Path, suffixes: tuple[str, ...], parse: Callable[[str], _Entry]
) -> Items:
    """Reads files with an utterance on each line. Audio is found by name, in any format."""
    unlisted = DiskTable()
    for path in list_files(root, *AUDIO_SUFFIXES):
        unlisted.add(path.stem.lower(), str(path))

    def utterance(line: str) -> Iterator[Utterance]:
        name, speaker, text = parse(line)
        if not (audio := unlisted.pop(name.lower())):
            raise UserError(f"no audio file is named {name}, or it is listed twice")
        yield Utterance(name.lower(), locate(audio), speaker, text)

    transcripts = list(list_files(root, *suffixes))
    yield from read_each(root, transcripts, lambda path: each(numbered_lines(path), utterance))
    if transcripts:
        yield from (Problem(f"{path}: no transcript lists it") for path in unlisted.values())


def read_librispeech(root: Path) -> Items:
    """Reads LibriSpeech: `<speaker>/<chapter>/` folders, each with one `.trans.txt` file."""
    return _read_transcripts(root, (".trans.txt",), _librispeech_entry)


def _librispeech_entry(line: str) -> _Entry:
    name, *words = line.split()
    return name, name.split("-")[0], " ".join(words)


def read_an4(root: Path) -> Items:
    """Reads CMU's AN4: `etc/an4_{train,test}.transcription`, and audio below `wav/`."""
    return _read_transcripts(root, _AN4_FILES, _an4_entry)


def _an4_entry(line: str) -> _Entry:
    if not (match := _AN4_LINE.fullmatch(line)):
        raise UserError("expected 'WORDS (utterance-speaker-b)'")
    text = re.sub(r"</?s>", " ", match["text"], flags=re.IGNORECASE)
    return match["name"], match["speaker"].lower(), text


def read_vctk(root: Path, subset: str = "mic1") -> Items:
    """Reads VCTK: `txt/p225/p225_001.txt`, and audio below `wav48/` or `wav48_silence_trimmed/`.

    Release 0.92 has each utterance from two microphones. The other fills in for `subset`.
    """
    recordings, transcripts = DiskTable(), DiskTable()
    for path in list_files(root, ""):
        name = re.sub(r"_mic\d$", "", stem := path.stem.lower())
        if is_audio(path) and stem.endswith(f"_{subset.lower()}"):
            recordings.put(name, [name, str(path)])
        elif is_audio(path):
            recordings.add(name, [name, str(path)])
        elif path.suffix.lower() == ".txt" and name.startswith(f"{path.parent.name.lower()}_"):
            transcripts.add(name, str(path))

    def pair(name: str, audio: str) -> tuple[Utterance, Path | None]:
        transcript = transcripts.pop(name)  # Speaker p315 has none.
        item = Utterance(name, locate(audio), name.partition("_")[0], language="en")
        return item, locate(transcript) if transcript else None

    yield from with_transcripts(root, (pair(*entry) for entry in recordings.values()))
    yield from (Problem(f"{path}: has no audio") for path in transcripts.values())


def read_common_voice(source: Path) -> Items:
    """Reads Common Voice from one table, a language's folder, or any folder above those."""
    if not source.is_dir():
        return _read_language(source, _validated_tables(listing(source.parent)[0]), [source])
    languages = (_validated_tables(files) for files in by_folder(source))
    return (item for tables in languages for item in _read_language(source, tables, [*tables]))


def _validated_tables(files: list[Path]) -> dict[Path, str]:
    """Returns the tables of checked clips with their splits: test sets first, and `train` last."""
    found = {}
    for path in (path for path in files if path.suffix.lower() in (".tsv", ".csv", ".txt")):
        split = "train" if path.stem.lower() == "validated" else file_split(path)
        if split and (path.suffix.lower() == ".tsv" or manifest_format(path) == "common_voice"):
            found[path] = split
    return dict(sorted(found.items(), key=lambda table: -strictness(table[1])))


def _read_language(source: Path, tables: dict[Path, str], wanted: list[Path]) -> Items:
    """`validated.tsv` also lists the clips of the other tables."""
    held_out, seen = DiskTable(), DiskTable()
    for path in (path for path in tables if tables[path] != "train"):
        # Not row by row, since a row that cannot be read must still keep its clip out of training.
        with open_text(path) as file:
            for cell in (cell for line in file for cell in re.split(r'[\t|;,"/\\]', line)):
                held_out.add(cell.strip(), tables[path])
    for item in read_each(source, wanted, _common_voice_table):
        if not isinstance(item, Utterance):
            yield item
        elif seen.add(item.id, table := str(item.manifest)) or seen.get(item.id) == table:
            yield replace(item, split=held_out.get(item.id.rpartition("/")[2]))


def _common_voice_table(table: Path) -> Items:
    def utterance(row: Row) -> Iterator[Utterance]:
        if not first_value(row, TEXT):
            raise UserError("needs a sentence")
        name = audio_name(row).replace("\\", "/").removeprefix("clips/")
        # The earliest releases leave out the suffix.
        yield row_utterance(
            row, table.parent / "clips" / (name if "." in name else f"{name}.mp3"), name
        )

    return each(table_rows(table, find_layout(table)), utterance)


def read_emilia(source: Path) -> Items:
    """Reads Emilia: JSON lines beside folders of MP3s, or WebDataset tars, or a folder of those."""

    def read(path: Path) -> Items:
        is_tar = path.suffix.lower() == ".tar"
        return tar_utterances(path) if is_tar else jsonl_utterances(path, look_above=True)

    paths = list_files(source, ".jsonl", ".jsonl.gz", ".tar") if source.is_dir() else [source]
    return read_each(source, paths, read)


@dataclass(frozen=True)
class _GigaAudio:
    aid: str
    path: str
    segments: list[Any]


@dataclass(frozen=True)
class _GigaSegment:
    sid: str
    begin_time: float
    end_time: float
    text_tn: str
    subsets: list[str]


def read_gigaspeech(source: Path, subset: str = "XL") -> Items:
    """Reads GigaSpeech's one large JSON file. It names no speakers, so each recording is one."""
    manifests = find_manifests(source, "gigaspeech")
    return read_each(source, manifests, lambda manifest: _gigaspeech_manifest(manifest, subset))


def _gigaspeech_manifest(manifest: Path, subset: str) -> Items:
    def recording(fields: Any) -> Items:
        audio = schema.parse(_GigaAudio, fields, "", ignore_unknown=True)
        path = find_audio(audio.path, manifest)

        def utterance(fields: Any) -> Iterator[Utterance]:
            segment = schema.parse(_GigaSegment, fields, "", ignore_unknown=True)
            subsets = {name.strip("{} ").upper() for name in segment.subsets}
            split = next((_HELD_OUT[name] for name in _HELD_OUT if name in subsets), None)
            if split or subset.upper() in subsets:
                text = _TAG.sub(lambda tag: _MARKS.get(tag[1].upper(), ""), segment.text_tn).strip()
                words = None if any(map(str.isalnum, text)) else ()
                times = span(segment.begin_time, segment.end_time)
                yield Utterance(
                    segment.sid, path, audio.aid.lower(), text, words, split, "en", times
                )

        numbered = enumerate(audio.segments, start=1)
        return each(((f"{manifest}: {audio.aid}, segment {n}", s) for n, s in numbered), utterance)

    return each(json_items(manifest, "audios.item"), recording)


class Line(NamedTuple):
    id: str
    text: str
    prompt: Path | None
    recording: Path | None


def read_seed_list(path: Path) -> list[Line]:
    """A bad line is an error, since a benchmark without it would be another benchmark."""
    lines: dict[str, Line] = {}

    def parse(line: str) -> Iterator[Line]:
        match cells(line, "|"):
            case [name, text]:
                files: list[str] = []
            case [name, text, prompt]:
                files = [prompt]
            case [name, _, prompt, text, *recording] if len(recording) < 2:
                files = [prompt, *recording]
            case _:
                raise UserError("expected 'id|prompt text|prompt audio|text'")
        if (name := name.removesuffix(".wav")) in lines or not name:
            raise UserError(f"the id '{name}' is empty, or listed more than once")
        paths = [find_audio(file, path, False) if file else None for file in (*files, "", "")]
        yield Line(name, text, paths[0], paths[1])

    for item in each(numbered_lines(path), parse):
        if isinstance(item, Problem):
            raise UserError(item.message)
        lines[item.id] = item
    if not lines:
        raise UserError(f"{path}: lists nothing")
    return list(lines.values())
