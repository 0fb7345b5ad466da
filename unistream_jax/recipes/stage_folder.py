"""A stage's folder: the record of what it was made from, and the files that the stage owns."""

import itertools
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.data import shards
from unistream_jax.errors import UserError
from unistream_jax.folders import (
    UNFINISHED,
    FolderFormat,
    Header,
    is_finished,
    remove_if_empty,
    reopen,
)
from unistream_jax.locations import copy_file, entries, is_remote, move_folder
from unistream_jax.recipes.experiment import Run, Stage
from unistream_jax.weights import model_folder

_LOGS = re.compile(r"metrics\.jsonl|rows\.json|events\.out\.tfevents\..+|plugins")
_SUPERSEDED = "superseded"
_DATA_FILES = re.compile(
    rf"(dataset|tally)\.json|skipped\.txt|report\.html|.+\.index|{shards.SHARD_NAME}|parts"
)


def _without_fingerprints(header: Header) -> Header:
    return header | {"inputs": None, "outside_inputs": {}}


def _with_special_tokens(header: Header) -> Header:
    """Version 3 called them markers."""
    settings = header.get("settings", {}).items()
    return header | {
        "settings": {n.replace(".markers.", ".special_tokens."): x for n, x in settings}
    }


FORMAT = FolderFormat(
    "unistream stage folder", "stage.json", [_without_fingerprints, _with_special_tokens], oldest=2
)
_SPARE = replace(FORMAT, header=".stage.spare.json")


@dataclass(frozen=True)
class Record:
    """Fingerprints are by stage in `inputs`, and by path in `outside_inputs`."""

    settings: dict[str, Any]
    inputs: dict[str, str] | None  # None for a stage from before there were fingerprints.
    outside_inputs: dict[str, str]


def write_record(folder: Path, record: Record) -> None:
    """Writes it twice, so that one damaged file does not cost the stage's checkpoints."""
    folder.mkdir(exist_ok=True)
    for copy in (FORMAT, _SPARE):
        copy.write_header(folder, asdict(record))


def read_record(folder: Path) -> Record | None:
    """Returns the record, or None where nothing was made yet. It refuses a user's folder."""
    if folder.is_file():
        raise UserError(f"{folder}: is a file, where a stage needs a folder; use another --workdir")
    names = [name for name, _ in entries(folder)] if folder.is_dir() else []
    if not (visible := [name for name in names if not name.startswith(".")]):
        return None
    try:
        header = FORMAT.read_header(folder)
    except UserError as error:
        if not is_damaged(folder / FORMAT.header):
            raise UserError(f"{error}; move it away, or use another --workdir") from None
        if _SPARE.header not in names:
            raise UserError(f"{error}; restore it, or remove the folder to start anew") from None
        header = _SPARE.read_header(folder)
    made = (n for n in visible if not (n == FORMAT.header or n.startswith(_SUPERSEDED)))
    if all(map(_LOGS.fullmatch, made)):
        return None
    return schema.parse(Record, header, str(folder / FORMAT.header))


def is_damaged(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (ValueError, FileNotFoundError) as error:
        return isinstance(error, ValueError)
    return False


def has_output(run: Run, stage: Stage) -> bool:
    """Whether the output exists. It refuses a folder there that the stage did not write."""
    if not is_finished(output := run.output(stage.name)):
        return False
    if stage.output_format:
        if output.is_dir() and all(name.startswith(".") for name, _ in entries(output)):
            return False
        stage.output_format.read_header(output)
    return True


def set_aside(run: Run, stage: Stage, with_training: bool) -> Path:
    """Moves the output, and perhaps checkpoints and logs, to a new folder in the stage's."""
    folder, output = run.folder(stage.name), run.output(stage.name)
    names = (f"{_SUPERSEDED}-{number}" for number in itertools.count(1))
    aside = next(folder / name for name in names if not (folder / name).exists())
    aside.mkdir()
    copy_file(folder / FORMAT.header, aside / FORMAT.header)
    if stage.output_format and output.is_dir():
        _move_output(output, aside / stage.output, stage.output_format is shards.FORMAT)
    else:
        _move(folder, aside, re.compile(re.escape(stage.output)))
    if with_training:
        _move(folder, aside, re.compile(f"checkpoints|{_LOGS.pattern}"))
    return aside


def _move_output(output: Path, target: Path, is_data: bool) -> None:
    """A user's files stay where they are."""
    own, writer = (_DATA_FILES, "parts") if is_data else (model_folder.OWN_FILES, "files")
    # First, so that an interruption cannot leave a part that looks whole.
    reopen(output, [name for name, _ in entries(output) if own.fullmatch(name)], writer)
    _move(output, target, own)
    if len(entries(output)) > 1:
        reopen(output, [], writer)
    else:
        (output / UNFINISHED).unlink()
        remove_if_empty(output)


def _move(source: Path, target: Path, own: re.Pattern[str]) -> None:
    for name, is_folder in entries(source):
        if own.fullmatch(name):
            target.mkdir(exist_ok=True)
            if is_folder or not is_remote(source):
                move_folder(source / name, target / name)
            else:
                copy_file(source / name, target / name)
                (source / name).unlink()
