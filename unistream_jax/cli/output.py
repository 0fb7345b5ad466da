"""Where a command's output goes."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from unistream_jax.errors import UserError
from unistream_jax.folders import has_signature
from unistream_jax.locations import is_remote, locate

if TYPE_CHECKING:
    from unistream_jax.audio.timebase import Samples

_STORED_FOLDERS = {
    "config.json": "unistream model",
    "dataset.json": "unistream data set",
    "stage.json": "unistream stage folder",
    "experiment.json": "unistream work folder",
    "evaluation.json": "unistream evaluation",
}
_STORED_FILE = re.compile(
    r".+\.(jsonl?|safetensors|index|array_record|html|txt)|source\..+|UNFINISHED", re.IGNORECASE
)


def refuse_overwriting(out: Path, *inputs: Path | str | None) -> None:
    """Refuses an output file that is an input, or part of a model folder, data set or the like."""
    if str(out) == "-":
        return
    target = Path(os.path.realpath(local_path(out)))
    if target.is_file():
        for given in (Path(name) for name in inputs if name and not is_remote(name)):
            files = filter(_is_stored, given.iterdir()) if given.is_dir() else [given]
            if any(file.exists() and target.samefile(file) for file in files):
                raise UserError(f"{out}: is also an input; choose another output")
    for path in (out, target):
        if _is_stored(path) and (kind := _stored_kind(path.parent)):
            raise UserError(f"{out}: would be part of a {kind}; choose another output")


def local_path(path: Path) -> Path:
    """Refuses a bucket's address, which `Path` has turned into a local folder's name by now."""
    if str(path).startswith("gs:/"):
        raise UserError(f"{str(path).replace(':/', '://', 1)}: this output must be on a disk")
    return locate(path)


def _is_stored(path: Path) -> bool:
    return bool(_STORED_FILE.fullmatch(path.name))


def _stored_kind(folder: Path) -> str | None:
    for name, kind in _STORED_FOLDERS.items():
        if has_signature(folder / name, f'"{kind}"'.encode()):
            return kind
    return None


def write_pieces(out: Path, make: Callable[[], Iterable["Samples"]]) -> None:
    """Writes audio to a file, which is checked before `make` runs, or for `-` as PCM to stdout."""
    from unistream_jax.audio.files import audio_writer, pcm_stream

    if str(out) == "-":
        for content in pcm_stream(make()):
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        return
    with audio_writer(out) as file:
        for piece in make():
            file.write(piece)
