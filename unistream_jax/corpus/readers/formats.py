"""Finds the reader of a corpus format by name, or detects the format from the corpus's layout."""

import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unistream_jax.corpus.readers import folder as folders
from unistream_jax.corpus.readers import manifests, public_corpora, toolkits
from unistream_jax.corpus.readers.audio_index import is_audio, listing
from unistream_jax.corpus.readers.folder import TRANSCRIPTS, sidecar, speaker_by_name
from unistream_jax.corpus.readers.given_times import span, with_given_times
from unistream_jax.corpus.readers.manifests import METADATA, manifest_format, possible_manifests
from unistream_jax.corpus.readers.parquet import read_parquet
from unistream_jax.corpus.readers.split_names import is_split_folder, named_split, with_splits
from unistream_jax.corpus.readers.webdataset import read_webdataset
from unistream_jax.data.utterance import Items, Problem, Utterance, Word, language_tag, speaker_name
from unistream_jax.errors import UserError
from unistream_jax.locations import locate
from unistream_jax.registry import PLUGIN_VARIABLE, Registry

Reader = Callable[[Path], Iterable[Utterance | Problem]]
BUILT_IN_READERS: dict[str, Callable[..., Items]] = {
    "jsonl": manifests.read_jsonl,
    **dict.fromkeys(("csv", "tsv", "ljspeech"), manifests.read_tables),
    "audiofolder": folders.read_audiofolder,
    "parquet": read_parquet,
    "webdataset": read_webdataset,
    "folder": folders.read_folder,
    "named": folders.read_named,
    "mfa": folders.read_mfa,
    "librispeech": public_corpora.read_librispeech,
    "libritts": folders.read_libritts,
    "vctk": public_corpora.read_vctk,
    "an4": public_corpora.read_an4,
    "common_voice": public_corpora.read_common_voice,
    "emilia": public_corpora.read_emilia,
    "gigaspeech": public_corpora.read_gigaspeech,
    "kaldi": toolkits.read_kaldi,
    "nemo": toolkits.read_nemo,
    "lhotse": toolkits.read_lhotse,
}
_REGISTERED = Registry("corpus format", dict.fromkeys(BUILT_IN_READERS, "corpus.readers.formats"))
_SUBSETS = {"gigaspeech": ("xs", "s", "m", "l", "xl"), "vctk": ("mic1", "mic2")}
# Detection looks at only a sample, so that a large corpus takes no longer than a small one.
_FOLDERS, _SUBFOLDERS, _MANIFESTS = 200, 24, 8
_BY_NAME = {
    "kaldi": re.compile(r"wav\.scp"),
    "librispeech": re.compile(r".*\.trans\.txt"),
    "libritts": re.compile(r".*\.normalized\.txt"),
    "an4": re.compile(r"an4_(train|test)\.transcription"),
}
# Each of these corpora holds files that on their own would be another format.
_INCLUDES = {
    "libritts": {"csv", "librispeech"},
    "lhotse": {"webdataset"},
    "nemo": {"webdataset"},
    "emilia": {"webdataset"},
    "common_voice": {"csv"},
    "mfa": {"folder"},
    "vctk": {"folder"},
}


def register_reader[R: Reader](name: str) -> Callable[[R], R]:
    """Registers a function that reads a corpus, as the format `name` of `unistream prepare`.

    The function takes the `Path` of one source, and yields an `Utterance` for each item, whose
    `audio` is the path of a file. It may be called several times, and must yield the same each
    time. Splits and speakers are then handled as they are for the built-in formats.

    Args:
        name: The value of `--format` and of `PrepareStage.format`, in any letter case.
    """

    def register(read: R) -> R:
        _REGISTERED.add(name.lower(), read)
        return read

    return register


def reader(corpus_format: str | None, subset: str | None = None) -> Callable[[Path], Items]:
    """Returns a format's reader. With no format, the reader detects that of each source."""
    name = corpus_format and corpus_format.lower()
    if name is not None and name not in BUILT_IN_READERS and not _REGISTERED.get(name):
        known = ", ".join([*BUILT_IN_READERS, *_REGISTERED.names()])
        plugin = f"name the module that registers it in {PLUGIN_VARIABLE}"
        raise UserError(f"no format '{name}'; choose from {known}, or {plugin}")
    offered = [x for each in _SUBSETS if name in (each, None) for x in _SUBSETS[each]]
    if subset is not None and subset.lower() not in offered:
        raise UserError("only gigaspeech takes a subset: XS, S, M, L or XL; and vctk: mic1 or mic2")
    if name is None:
        return lambda source: reader(detect_format(source), subset)(source)
    read = BUILT_IN_READERS.get(name) or functools.partial(_read_registered, name)
    options = {"subset": subset} if subset else {}
    return functools.partial(with_splits, functools.partial(read, **options))


def _read_registered(name: str, source: Path) -> Items:
    """Checks and normalises a user's utterances, as the built-in readers do a manifest's rows."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder")
    for item in _REGISTERED.require(name, str(source))(source):
        if isinstance(item, Problem):
            yield item
            continue
        if not (isinstance(item, Utterance) and isinstance(item.audio, str | os.PathLike)):
            raise UserError(f"the reader '{name}' must yield `Utterance`s whose audio is a path")
        try:
            # NumPy's floats are not JSON.
            words = [Word(x.text, float(x.start), float(x.end)) for x in item.words or ()]
            text = item.text or " ".join(word.text for word in words)
            start, end = item.span or (0, None)
            yield replace(
                item,
                id=str(item.id),
                audio=locate(item.audio),
                speaker=speaker_name(item.speaker),
                text=text,
                words=with_given_times(text, words) if words else None if text else item.words,
                split=named_split(item.split),
                language=language_tag(item.language),
                span=item.span and span(float(start), end if end is None else float(end)),
                duration=float(item.duration) if item.duration else None,
            )
        except UserError as error:
            yield Problem(f"{item.id}: {error}")


def read_corpus(
    sources: Sequence[Path],
    corpus_format: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> Items:
    """Yields the items of all sources. `split` replaces theirs, and "train" allows a draw."""
    split = named_split(split)
    formats = [corpus_format or detect_format(source) for source in sources]
    for source, name in zip(sources, formats, strict=True):
        items = reader(name, subset)(source)
        if (first := next(items, None)) is None:
            raise UserError(f"{source}: holds no utterances in the format '{name}'")
        for item in itertools.chain([first], items):
            if split and isinstance(item, Utterance):
                item = replace(item, split=None if split == "train" else split)
            yield item


def detect_format(source: Path) -> str:
    """Returns the format of a manifest or a folder. An ambiguous layout is refused."""
    if not source.is_dir():
        return _file_format(source)
    found: dict[str, Path] = {}
    audio: list[Path] = []
    for folder, files, subfolders in _sampled_folders(source):
        audio += itertools.islice(filter(is_audio, files), 1000)
        for name, path in _candidates(folder, files, subfolders):
            found.setdefault(name, path)
    for name in set().union(*(_INCLUDES.get(name, ()) for name in found)):
        found.pop(name, None)
    if (table := found.get("audiofolder")) and manifest_format(table) in found:
        del found["audiofolder"]  # Manifests of its kind lie beside it, such as test.csv.
    elif table and "folder" in found:
        del found["audiofolder"]  # Which reads the table as well.
    if len(found) > 1:
        candidates = " or ".join(f"{name} (for {path})" for name, path in sorted(found.items()))
        raise UserError(f"{source}: may be {candidates}; choose one with --format")
    if not found and not audio:
        raise UserError(f"{source}: holds no audio and no manifest of a known format")
    kind = next(iter(found), "folder")
    return "named" if kind == "folder" and _names_hold_speakers(source, audio) else kind


def _file_format(path: Path) -> str:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if is_audio(path):
        raise UserError(f"{path}: is an audio file; name its folder, or a manifest that lists it")
    if path.name.lower() == "wav.scp":
        return "kaldi"
    # Where only the suffix tells, that format's reader can say what is wrong.
    by_suffix = {".jsonl": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
    if not (found := manifest_format(path) or by_suffix.get(path.suffix.lower())):
        raise UserError(f"{path}: is no manifest of a known format")
    return found


def _sampled_folders(root: Path) -> Iterator[tuple[Path, list[Path], list[str]]]:
    """Yields folders from the top down, each with its files and the names of its subfolders."""
    queue = deque([(root, 0)])
    for _ in range(_FOLDERS):
        if not queue:
            return
        folder, depth = queue.popleft()
        files, subfolders = listing(folder)
        yield folder, files, subfolders
        if not any(path.name.lower() == "wav.scp" for path in files):
            # Fewer are followed further down, so that the sample reaches the deepest level.
            few = subfolders[: _SUBFOLDERS if depth == 0 else 6 if len(queue) < _SUBFOLDERS else 1]
            queue.extend((folder / name, depth + 1) for name in few)


def _candidates(
    folder: Path, files: list[Path], subfolders: list[str]
) -> Iterator[tuple[str, Path]]:
    """Yields each format that a folder's content points to, and the file that does so."""
    by_name, below = {path.name.lower(): path for path in files}, [x.lower() for x in subfolders]
    if "txt" in below and any(name.startswith("wav48") for name in below):
        yield "vctk", folder / subfolders[below.index("txt")]
    for name, path in by_name.items():
        yield from ((kind, path) for kind, pattern in _BY_NAME.items() if pattern.fullmatch(name))
        if METADATA.fullmatch(name):
            if manifest_format(path):
                yield "audiofolder", path
        elif name.endswith((".tar", ".parquet")):
            yield str(manifest_format(path)), path
        elif is_audio(path):
            if transcript := sidecar(path, by_name, (".lab", ".textgrid")):
                yield "mfa", transcript
            elif transcript := sidecar(path, by_name, TRANSCRIPTS):
                yield "folder", transcript
    others = (path for path in possible_manifests(files) if not METADATA.fullmatch(path.name))
    for path in itertools.islice(others, _MANIFESTS):
        if kind := manifest_format(path):
            yield kind, path


def _names_hold_speakers(root: Path, audio: list[Path]) -> bool:
    """With no subfolder for each speaker, `103-1240.flac` beside `27-123.flac` are two voices."""
    flat = all(x.parent == root or is_split_folder(x.parent, root) for x in audio)
    speakers = {speaker_by_name(path) for path in audio}
    if any(is_split_folder(root / name, root) for name in speakers):  # As in `train_1.wav`.
        return False
    return flat and len(speakers) > 1 and all(speaker_by_name(x) != x.stem.lower() for x in audio)
