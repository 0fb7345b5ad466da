"""Tells the format of a corpus from its layout."""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import is_audio, listing
from unistream_jax.corpus.readers.folder import TRANSCRIPTS, sidecar, speaker_by_name
from unistream_jax.corpus.readers.manifests import METADATA, manifest_format, possible_manifests
from unistream_jax.corpus.readers.split_names import is_split_folder
from unistream_jax.errors import UserError

# Only a sample is looked at, so that a large corpus takes no longer than a small one.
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


def detect_format(source: Path) -> str:
    """The format of a manifest or a folder. An ambiguous layout is refused with its candidates."""
    if not source.is_dir():
        return _file_format(source)
    found: dict[str, Path] = {}
    audio: list[Path] = []
    for folder, files, subfolders in _sample(source):
        audio += itertools.islice(filter(is_audio, files), 1000)
        for name, evidence in _evidence(folder, files, subfolders):
            found.setdefault(name, evidence)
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


def _sample(root: Path) -> Iterator[tuple[Path, list[Path], list[str]]]:
    """Folders from the top down, each with its files and the names of its subfolders."""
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


def _evidence(folder: Path, files: list[Path], subfolders: list[str]) -> Iterator[tuple[str, Path]]:
    """Each format that a folder's content points to, and the file that does so."""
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
