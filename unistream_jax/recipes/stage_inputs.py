"""Fingerprints stages' inputs, and clears the way for a stage whose inputs have changed."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from unistream_jax.data import shards
from unistream_jax.errors import UserError
from unistream_jax.folders import remove_scratch
from unistream_jax.locations import entries, is_remote, locate
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import Run, Stage
from unistream_jax.recipes.stage_folder import has_output, read_record, set_aside, write_record
from unistream_jax.recipes.stage_settings import is_lengthened, record_settings
from unistream_jax.train.checkpoint_folder import saved_steps
from unistream_jax.weights import model_folder
from unistream_jax.weights.integrity import file_checksum

_READ_FILES = 1000  # Of a folder with more, or in a bucket, sizes and dates stand for the content.
MODEL_FILES = r".*\.(json|jinja|safetensors)"


def output_fingerprint(path: Path) -> str:
    if (path / shards.FORMAT.header).is_file():
        return shards.DataSet(path).fingerprint
    if (path / model_folder.FORMAT.header).is_file():
        return model_folder.model_fingerprint(path)
    return _files_fingerprint(path, ".*")


def path_fingerprints(names: Iterable[str | None], pattern: str = ".*") -> dict[str, str]:
    """Fingerprints the names that are paths, unlike a hub id. `pattern` chooses the files."""
    paths = {name: locate(name) for name in names if name}
    return {name: _files_fingerprint(x, pattern) for name, x in paths.items() if x.exists()}


def _files_fingerprint(path: Path, pattern: str) -> str:
    files = list(_files(path, pattern)) if path.is_dir() else [path] * path.exists()
    digest = hashlib.sha256()
    for file in files:
        if is_remote(path) or len(files) > _READ_FILES:
            content = f"{(found := file.stat()).st_size} {found.st_mtime_ns}"
        else:
            content = file_checksum(file)
        digest.update(repr((str(file).removeprefix(str(path)), content)).encode())
    return digest.hexdigest()


def _files(folder: Path, pattern: str) -> Iterator[Path]:
    for name, is_folder in sorted(entries(folder)):
        if is_folder and not name.startswith("."):
            yield from _files(folder / name, pattern)
        elif not name.startswith(".") and re.fullmatch(pattern, name):
            yield folder / name


@dataclass(frozen=True)
class Freshness:
    """Decides on the first host which stages must run. A stage's inputs must be done first."""

    run: Run
    _outside: dict[str, dict[str, str]] = field(default_factory=dict)

    def is_done(self, stage: Stage) -> bool:
        if not has_output(self.run, stage) or self._changed_input(stage):
            return False
        if not is_lengthened(self.run, stage):
            return True
        if not saved_steps((folder := self.run.folder(stage.name)) / "checkpoints"):
            raise UserError(
                f"{folder}: has no checkpoint to continue from; keep its steps as they were, "
                "or remove this folder to train the stage anew"
            )
        return False

    def keep(self, stage: Stage) -> None:
        """A stage that was made without fingerprints gets those of its outside inputs now."""
        record, outside = read_record(folder := self.run.folder(stage.name)), self._of(stage)
        if record and outside.keys() - record.outside_inputs.keys():
            write_record(folder, replace(record, outside_inputs=outside | record.outside_inputs))

    def begin(self, stage: Stage) -> None:
        """Sets aside what was made from other inputs or in fewer steps, and deletes nothing."""
        run = self.run
        if changed := self._changed_input(stage):
            aside = set_aside(run, stage, with_training=True)
            say(f"{stage.name}: {changed} has changed; what was made before is now in {aside}")
        elif has_output(run, stage):
            aside = set_aside(run, stage, with_training=False)
            say(f"{stage.name}: has more steps to take; its earlier result is now in {aside}")
        inputs = {name: output_fingerprint(run.output(name)) for name in run.inputs(stage)}
        record_settings(run, stage, inputs, self._of(stage))
        remove_scratch(run.output(stage.name))

    def _of(self, stage: Stage) -> dict[str, str]:
        if stage.name not in self._outside:
            self._outside[stage.name] = stage.outside_inputs()
        return self._outside[stage.name]

    def _changed_input(self, stage: Stage) -> str:
        run = self.run
        if (record := read_record(run.folder(stage.name))) is None:
            return ""
        for name in run.inputs(stage):
            if record.inputs is None:  # An input with fingerprints was made later, then.
                earlier = read_record(run.folder(name))
                changed = earlier is not None and earlier.inputs is not None
            else:
                changed = record.inputs.get(name) != output_fingerprint(run.output(name))
            if changed:
                return f"the output of '{name}'"
        if stage.redoes_changed_parts and not has_output(run, stage):
            return ""
        # One that is gone has not changed: people delete a corpus once it is prepared.
        now, then = self._of(stage), record.outside_inputs
        return next((name for name in now if then.get(name, now[name]) != now[name]), "")
