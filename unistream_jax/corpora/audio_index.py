"""Finds the audio files of a corpus."""

import os
from pathlib import Path

from unistream_jax.audio.files import AUDIO_SUFFIXES
from unistream_jax.errors import UserError


def list_files(root: Path) -> list[Path]:
    """Every file below `root`, in a stable order, without hidden ones such as macOS's `._a.wav`."""
    if not root.is_dir():
        raise UserError(f"{root}: {'is not a folder' if root.exists() else 'no such folder'}")
    files, seen = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return files


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES
