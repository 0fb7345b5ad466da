"""Reads folders of audio, with a transcript beside each file or in a `metadata` table."""

import contextlib
import functools
import mimetypes
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import by_folder, full_name, full_path, is_audio
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.given_times import read_tiers, span, with_given_times
from unistream_jax.corpus.readers.manifests import (
    METADATA,
    jsonl_utterances,
    manifest_format,
    read_each,
    table_utterances,
)
from unistream_jax.corpus.readers.parquet import parquet_utterances
from unistream_jax.corpus.readers.split_names import is_split_folder
from unistream_jax.corpus.readers.text_files import open_text, read_transcript
from unistream_jax.data.utterance import Items, Problem, Utterance, speaker_name
from unistream_jax.errors import UserError
from unistream_jax.locations import is_remote
from unistream_jax.threads import threaded

TRANSCRIPTS = (".txt", ".lab")
# What speech tools leave beside audio, besides the types that Python knows.
_NOT_AUDIO = (
    *(".lab", ".textgrid", ".ctm", ".jsonl", ".parquet", ".arrow", ".npy", ".npz", ".pt", ".pth"),
    *(".pkl", ".ark", ".safetensors", ".array_record", ".index", ".db", ".ini", ".xlsx", ".docx"),
    *(".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar", ".webp", ".asd", ".pkf", ".reapeaks", ".m3u"),
)
_TIMED_LABELS = re.compile(r"(?:[\d.]+\s+[\d.]+\s+[^\s\d]\S*\s*){2}")
_Pair = tuple[Utterance | Problem, Path | None]


def read_folder(root: Path) -> Items:
    """The first subfolder that is not named after a split is the speaker."""
    return _read(root, _speaker_by_folder(root), TRANSCRIPTS)


def read_mfa(root: Path) -> Items:
    """Reads a Montreal Forced Aligner corpus, which may have a TextGrid for each recording."""
    return _read(root, _speaker_by_folder(root), (".lab", ".txt", ".textgrid"))


def read_named(root: Path) -> Items:
    """A file's name starts with its speaker: `103-1240.flac`, `p225_001.wav`."""
    return _read(root, speaker_by_name, TRANSCRIPTS)


def read_audiofolder(root: Path) -> Items:
    """Reads Hugging Face's layout. Where a `metadata` table lies, only what it lists is read."""
    if root.is_file():
        return read_each(root, [root], _metadata_utterances)
    return _read(root, lambda path: "", TRANSCRIPTS, only_listed=True)


def read_libritts(root: Path) -> Items:
    """Reads `<subset>/<speaker>/<chapter>/<id>.wav` beside `<id>.normalized.txt`."""
    for item in _read(root, speaker_by_name, (".normalized.txt",)):
        if isinstance(item, Problem):
            yield item
        elif not item.text:
            yield Problem(f"{item.audio}: has no .normalized.txt with its transcript")
        else:
            yield replace(item, id=item.location.stem.lower(), language="en")


def speaker_by_name(path: Path) -> str:
    return re.split(r"[-_ ]", path.stem)[0].lower()


def _speaker_by_folder(root: Path) -> Callable[[Path], str]:
    top = full_path(root)

    @functools.lru_cache(16)
    def speaker(folder: Path) -> str:
        chain = [folder, *folder.parents]
        if top not in chain:
            return ""
        below = chain[: chain.index(top)][::-1] or [top]
        return next((each.name for each in below if not is_split_folder(each, top)), "")

    return lambda path: speaker(full_path(path).parent)


def _read(
    root: Path, speaker: Callable[[Path], str], endings: tuple[str, ...], only_listed: bool = False
) -> Items:
    tables = [
        path
        for files in by_folder(root)
        for path in files
        if METADATA.fullmatch(path.name) and (only_listed or manifest_format(path))
    ]
    listed = DiskTable()

    @functools.lru_cache(16)
    def files_in(folder: Path) -> dict[str, Path]:
        with contextlib.suppress(UserError):
            return {path.name.lower(): path for path in next(by_folder(folder))}
        return {}

    def from_tables() -> Iterator[_Pair]:
        for item in read_each(root, tables, _metadata_utterances):
            if isinstance(item, Problem):
                yield item, None
                continue
            listed.add(full_name(path := item.location), True)
            beside = {} if item.text or item.span else files_in(path.parent)
            named = replace(item, speaker=item.speaker or speaker(path))
            yield named, sidecar(path, beside, endings)

    def from_files() -> Iterator[_Pair]:
        covered = tuple(f"{table.parent}/" for table in tables) if only_listed else ()
        for files in by_folder(root):
            beside = {path.name.lower(): path for path in files}
            for path in files:
                if covered and f"{path.parent}/".startswith(covered):
                    break
                if _may_be_audio(path) and not (tables and listed.get(full_name(path))):
                    item = Utterance(path.relative_to(root).as_posix(), path, speaker(path))
                    yield item, sidecar(path, beside, endings)

    yield from with_transcripts(root, from_tables())
    yield from with_transcripts(root, from_files())


def _metadata_utterances(path: Path) -> Items:
    if path.suffix.lower() == ".parquet":
        return parquet_utterances(path)
    return jsonl_utterances(path) if ".json" in path.name.lower() else table_utterances(path, False)


def sidecar(audio: Path, files: dict[str, Path], endings: tuple[str, ...]) -> Path | None:
    """Returns `a.txt` or `a.wav.txt` from among files keyed by their lower-case names."""
    names = (name.lower() + ending for ending in endings for name in (audio.stem, audio.name))
    return next((files[name] for name in names if name in files), None)


def _may_be_audio(path: Path) -> bool:
    """A binary file of an unknown type goes to the decoder, which reads it or names it."""
    if is_audio(path):
        return True
    if (suffix := path.suffix.lower()) in _NOT_AUDIO:
        return False
    if (kind := _types().get(suffix)) and kind != "application/octet-stream":
        return kind.startswith(("audio/", "video/"))
    with contextlib.suppress(UserError), open_text(path) as file:
        return bool(re.search("[\0-\x08]", file.read(4096)))
    return False


@functools.cache
def _types() -> dict[str, str]:
    """Returns Python's own MIME types, which unlike the system's are the same on every host."""
    return mimetypes.MimeTypes().types_map[True]


def with_transcripts(root: Path, pairs: Iterable[_Pair]) -> Items:
    """Gives each utterance the text of the file that comes with it."""
    # From a bucket, each transcript takes a few requests.
    for items in threaded(_transcribed, pairs, 32) if is_remote(root) else map(_transcribed, pairs):
        yield from items


def _transcribed(pair: _Pair) -> list[Utterance | Problem]:
    item, transcript = pair
    if isinstance(item, Problem) or transcript is None:
        return [item]
    try:
        if transcript.suffix.lower() == ".textgrid":
            return list(_from_textgrid(item, transcript))
        text = read_transcript(transcript)
    except UserError as error:
        return [Problem(str(error))]
    if transcript.suffix.lower() == ".lab" and _TIMED_LABELS.match(text):
        return [Problem(f"{transcript}: holds timed labels as HTK writes them, not a transcript")]
    return [replace(item, text=text)]


def _from_textgrid(item: Utterance, grid: Path) -> Items:
    """Tiers of words time one utterance. Any other tier lists the utterances of a speaker."""
    tiers, of_words = read_tiers(grid)
    if of_words:
        words = sorted((word for _, found in tiers for word in found), key=lambda word: word.start)
        item = replace(item, text=" ".join(word.text for word in words))
        with contextlib.suppress(UserError):  # Speakers who overlap are left to the aligner.
            item = replace(item, words=with_given_times(item.text, words) or None)
        yield item
        return
    for name, intervals in tiers:
        for each in intervals:
            yield replace(
                item,
                id=f"{item.id}@{name}@{each.start}",
                speaker=speaker_name(name),
                text=each.text,
                span=span(each.start, each.end),
            )
