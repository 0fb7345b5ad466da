"""Runs an experiment's stages in a work folder, and guards what is already there."""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from unistream_jax.compilation import use_compilation_cache
from unistream_jax.errors import UserError
from unistream_jax.folders import FolderFormat
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import DataStage, Experiment, Run, Stage
from unistream_jax.train.allocator import reuse_freed_memory

WORK_FOLDER = FolderFormat("unistream work folder", "experiment.json", version=1)
STAGE_FOLDER = FolderFormat("unistream stage folder", "stage.json", version=1)


def run_experiment(experiment: Experiment, workdir: Path) -> Run:
    """Skips finished stages and resumes a started one. Refuses to mix two configs' results."""
    reuse_freed_memory()
    use_compilation_cache()
    run = Run(experiment, workdir)
    stages = [s for s in experiment.stages if not (s.name == "corpus" and experiment.data)]
    for stage in stages:
        _check_unchanged(run, stage)
    if (workdir / WORK_FOLDER.header).exists():
        WORK_FOLDER.read_header(workdir)
    with _locked(workdir):
        WORK_FOLDER.write_header(workdir, asdict(experiment))
        for stage in stages:
            if run.output(stage.name).exists():
                say(f"{stage.name}: already done")
                continue
            say(f"{stage.name}: starting")
            started = time.perf_counter()
            run.folder(stage.name).mkdir(exist_ok=True)
            STAGE_FOLDER.write_header(run.folder(stage.name), {"settings": _settings(run, stage)})
            stage.run(run)
            say(f"{stage.name}: done in {time.perf_counter() - started:.0f} s")
    return run


@contextlib.contextmanager
def _locked(workdir: Path) -> Iterator[None]:
    workdir.mkdir(parents=True, exist_ok=True)
    with (workdir / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{workdir}: another run is using this work folder") from None
        yield


def _settings(run: Run, stage: Stage) -> dict[str, Any]:
    """All that decides a stage's output, by the names that overrides use."""
    own, needs = asdict(stage), list(stage.needs)
    if isinstance(stage, DataStage) and run.given_data(stage):
        own["data"] = f"the data set {run.data(stage).fingerprint[:16]}"  # It may have moved.
    elif isinstance(stage, DataStage):
        needs.append("corpus")
    settings = {"seed": run.experiment.seed} | flatten_dict({stage.name: own}, sep=".")
    for name in needs:
        settings |= _settings(run, run.experiment[name])
    return json.loads(json.dumps(settings))


def _check_unchanged(run: Run, stage: Stage) -> None:
    folder, wanted = run.folder(stage.name), _settings(run, stage)
    contents = {p.name for p in folder.glob("[!.]*")}
    if contents <= {STAGE_FOLDER.header} and not folder.is_file():
        return  # Nothing was made yet, so nothing can be mixed up.
    found = STAGE_FOLDER.read_header(folder).get("settings", {})
    for name in sorted(found.keys() | wanted.keys()):
        if found.get(name) != wanted.get(name):
            raise UserError(
                f"{folder}: was made with {name} = {found.get(name)}, not {wanted.get(name)}; "
                "use another --workdir, or remove this folder to run the stage anew"
            )
