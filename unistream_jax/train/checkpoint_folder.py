"""Commits, lists and removes a stage's checkpoints. Only the first host changes the folder.

It follows Orbax's convention. On a disk, a checkpoint gets its name once it is whole. A bucket
cannot rename a folder, so there a commit file is written last and removed first.

Orbax's own clean-up does not fit. It removes a user's files with their folder, takes any folder in
a bucket that lacks a commit file for its own, and deletes an old step while it still looks whole.
"""

import errno
import itertools
import re
from pathlib import Path

from unistream_jax.folders import not_ours, remove_if_empty
from unistream_jax.locations import entries, is_remote, move_folder, remove_folder
from unistream_jax.progress import say

_COMMIT_FILE, _UNFINISHED = "commit_success.txt", ".orbax-checkpoint-tmp"
_NAME = re.compile(rf"(0|[1-9][0-9]*)({re.escape(_UNFINISHED)})?")
_ITEMS = ("state", "position")
_KEPT = 2


def since(step: int) -> str:
    """Says what going back to `step` costs, for a message."""
    return f"only the steps since {f'step {step}' if step else 'the start'} run again"


def writing_place(folder: Path, step: int) -> Path:
    return folder / f"{step}{'' if is_remote(folder) else _UNFINISHED}"


def begin(folder: Path, step: int) -> None:
    """Creates the folders. An earlier attempt's files stay, since they may still be in use."""
    for item in _ITEMS:
        (writing_place(folder, step) / item).mkdir(parents=True, exist_ok=True)


def commit(folder: Path, step: int) -> None:
    (writing_place(folder, step) / _COMMIT_FILE).write_bytes(b"")
    if not is_remote(folder):
        try:
            writing_place(folder, step).rename(folder / str(step))
        except OSError as error:
            in_the_way = error.errno in (errno.ENOTEMPTY, errno.ENOTDIR)
            raise (not_ours(folder / str(step)) if in_the_way else error) from None


def _withdraw(folder: Path, step: int) -> Path:
    """Undoes `commit`, so that a kill cannot leave part of a checkpoint that looks whole."""
    if is_remote(folder):
        (folder / str(step) / _COMMIT_FILE).unlink()
    else:
        (folder / str(step)).rename(writing_place(folder, step))
    return writing_place(folder, step)


def _survey(folder: Path) -> tuple[list[int], list[Path]]:
    """Returns the steps of the whole checkpoints, newest first, and the half-written ones."""
    steps, unfinished = [], []
    for name, is_folder in entries(folder) if folder.exists() else ():
        if not (is_folder and (match := _NAME.fullmatch(name))):
            continue
        own = _own_entries(folder / name)
        if not match[2] and (_COMMIT_FILE in own if is_remote(folder) else own):
            steps.append(int(name))
        elif own:
            unfinished.append(folder / name)
    return sorted(steps, reverse=True), unfinished


def _own_entries(checkpoint: Path) -> dict[str, bool]:
    """Maps each entry of ours to whether it is a folder. A user's files are never removed."""
    return dict(entry for entry in entries(checkpoint) if entry[0] in (*_ITEMS, _COMMIT_FILE))


def _remove(checkpoint: Path) -> None:
    for name, is_folder in _own_entries(checkpoint).items():
        remove_folder(checkpoint / name) if is_folder else (checkpoint / name).unlink()
    remove_if_empty(checkpoint)


def saved_steps(folder: Path) -> list[int]:
    """Returns the steps that have a whole checkpoint, newest first."""
    return _survey(folder)[0]


def recover(folder: Path) -> list[int]:
    """Removes what a killed job left, and returns the saved steps, newest first."""
    steps, unfinished = _survey(folder)
    for path in unfinished:
        say(f"{path}: was half written; {since(max(steps, default=0))}")
        _remove(path)
    return steps


def prune(folder: Path) -> None:
    """Keeps the newest two."""
    steps, unfinished = _survey(folder)
    for path in unfinished:
        _remove(path)
    for step in steps[_KEPT:]:
        _remove(withdrawn := _withdraw(folder, step))
        if not is_remote(folder) and withdrawn.exists():  # It holds a user's files.
            withdrawn.rename(folder / str(step))


def set_aside(folder: Path, step: int) -> Path:
    names = (f"damaged-{step}{'-again' * repeat}" for repeat in itertools.count())
    aside = next(folder / name for name in names if not (folder / name).exists())
    move_folder(_withdraw(folder, step), aside)
    return aside
