"""Compares a stage's settings with those it was started with, so that results are never mixed."""

import contextlib
import dataclasses
import json
import re
import shlex
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, get_args

from flax.traverse_util import flatten_dict

from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import BatchScaling, DataStage, Run, Stage, TrainingStage
from unistream_jax.recipes.overrides import apply_overrides
from unistream_jax.recipes.stage_folder import Record, read_record, write_record

Settings = dict[str, Any]
# These change speed, memory or logs, and never the result.
_FREE = re.compile(
    r".*\.(accumulation|remat|attention|unroll|validation_batches|jobs|profile_steps"
    r"|mel_folder|assume\..*|\w+_every)"
)
# These may change when a stage gets more steps. Experiments work out the shares from the steps.
_SCHEDULE = re.compile(r"(\w+)\.training\.(steps|stop_after|warmup_share|final_share)")
# The defaults that release 0.1.0 had for settings that are now chosen automatically.
_FORMER_DEFAULTS = {"format": "jsonl", "min_score": 0.3}


def record_settings(
    run: Run, stage: Stage, inputs: Mapping[str, str] = {}, outside_inputs: Mapping[str, str] = {}
) -> None:
    record = Record(_settings(run, stage), dict(inputs), dict(outside_inputs))
    write_record(run.folder(stage.name), record)


def check_unchanged(run: Run, stage: Stage) -> None:
    """Refuses a started stage whose settings have changed, and says how to resume it."""
    found = _recorded(run, stage)
    if found is not None and (names := _differences(run, stage, found)):
        difference = (
            f"{names[0]} = {found.get(names[0])}, not {_settings(run, stage).get(names[0])}"
        )
        overrides = " ".join(_batch_overrides(run) or _former_overrides(run))
        resume = f"to resume it, add {overrides}; or else " if overrides else ""
        raise UserError(
            f"{run.folder(stage.name)}: was made with {difference}; "
            f"{resume}use another --workdir, or remove this folder to run the stage anew"
        )


def is_lengthened(run: Run, stage: Stage) -> bool:
    """Whether the stage is now to take more steps than it was started with."""
    found = _recorded(run, stage)
    return found is not None and _has_more_steps(stage.name, found, _settings(run, stage))


def _has_more_steps(stage: str, found: Settings, wanted: Settings) -> bool:
    names = f"{stage}.training.steps", f"{stage}.training.stop_after"
    (steps, stop), (new_steps, new_stop) = (map(each.get, names) for each in (found, wanted))
    if not (steps and new_steps):
        return False
    return new_steps >= steps and (new_stop or new_steps) > (stop or steps)


def _recorded(run: Run, stage: Stage) -> Settings | None:
    """Returns the recorded settings. One that did not exist then had the effect of its default."""
    if (record := read_record(run.folder(stage.name))) is None:
        return None
    found, wanted = dict(record.settings), _settings(run, stage)
    for each in run.experiment.stages:
        _add_defaults(found, each, each.name)
    for name in found.keys() & wanted.keys() if record.inputs is None else ():
        former = _FORMER_DEFAULTS.get(name.rpartition(".")[2])
        if former and found[name] == former and wanted[name] in (None, ""):
            found[name] = wanted[name]
    return found


def _add_defaults(found: Settings, config: Any, prefix: str) -> None:
    """Gives each field that a recorded config lacks its default, at any depth."""
    if not (below := {n.removeprefix(f"{prefix}.") for n in found if n.startswith(f"{prefix}.")}):
        return
    recorded = {name.partition(".")[0] for name in below}
    for field in dataclasses.fields(config):
        name, value = f"{prefix}.{field.name}", getattr(config, field.name)
        if field.name not in recorded and field.default is not dataclasses.MISSING:
            found |= flatten_dict({name: _as_json(field.default)}, sep=".")
        elif dataclasses.is_dataclass(value):
            _add_defaults(found, value, name)
        elif isinstance(value, tuple) and isinstance(found.get(name), list):
            # Such as the sources of a task.
            for old, item in zip(found[name], value, strict=False):
                for each in dataclasses.fields(item) if isinstance(old, dict) else ():
                    if each.default is not dataclasses.MISSING:
                        old.setdefault(each.name, _as_json(each.default))


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=asdict))


def _differences(run: Run, stage: Stage, found: Settings) -> list[str]:
    """Returns the settings that matter and are not as they were recorded."""
    wanted = _settings(run, stage)

    def matters(name: str) -> bool:
        schedule = _SCHEDULE.fullmatch(name)
        longer = schedule and _has_more_steps(schedule[1], found, wanted)
        return found.get(name) != wanted.get(name) and not (longer or _FREE.fullmatch(name))

    return list(filter(matters, sorted(found.keys() | wanted.keys())))


def _started(run: Run) -> dict[str, Settings]:
    stages = run.experiment.running_stages
    return {s.name: found for s in stages if (found := _recorded(run, s)) is not None}


def _resumes(run: Run) -> bool:
    """Whether every started stage has its settings, with no more steps than it had."""
    return not any(
        _differences(run, run.experiment[name], found) or is_lengthened(run, run.experiment[name])
        for name, found in _started(run).items()
    )


def _batch_overrides(run: Run) -> list[str]:
    """Returns the batch multiples and rule of the started stages, if nothing else differs."""
    experiment, stages, overrides = run.experiment, {s.name: s for s in run.experiment.stages}, []
    recorded = ChainMap(*_started(run).values())  # Each has those of the stages it needs, too.
    for stage in experiment.training_stages:
        written = experiment.as_written(stage)
        if multiple := _recorded_multiple(written, recorded):
            stages[stage.name] = replace(written, batch_multiple=multiple)
            if written.with_more_rows(multiple).batch_rows != stage.batch_rows:
                overrides.append(f"{stage.name}.batch_multiple={multiple}")
    for rule in dict.fromkeys([experiment.batch_scaling, *get_args(BatchScaling)]):
        earlier = replace(experiment, stages=tuple(stages.values()), batch_scaling=rule).resolved()
        if _resumes(replace(run, experiment=earlier)):
            other_rule = [] if rule == experiment.batch_scaling else [f"batch_scaling={rule}"]
            return overrides + other_rule
    return []


def _recorded_multiple(written: TrainingStage, found: Mapping[str, Any]) -> int | None:
    for name, rows in written.batch_rows.items():
        if isinstance(recorded := found.get(f"{written.name}.{name}"), int):
            return max(1, recorded // rows)
    return None


def _former_overrides(run: Run) -> list[str]:
    """Returns overrides for stages of an earlier release, whose experiments had other values."""
    values: Settings = {}
    for name, found in _started(run).items():
        record, wanted = read_record(run.folder(name)), _settings(run, run.experiment[name])
        if record and record.inputs is None:
            kept = (n for n in found.keys() & wanted.keys() if not _FREE.fullmatch(n))
            values |= {n: found[n] for n in kept if found[n] != wanted[n]}
    overrides = [f"{n}={x if isinstance(x, str) else json.dumps(x)}" for n, x in values.items()]
    with contextlib.suppress(UserError):
        changed = replace(run, experiment=apply_overrides(run.experiment, overrides))
        if not run.experiment.recipe and _resumes(changed):
            return sorted(map(shlex.quote, overrides))
    return []


def _settings(run: Run, stage: Stage) -> Settings:
    """Returns all that decides a stage's output, by the names that overrides use."""
    own = asdict(stage)
    if isinstance(stage, DataStage) and run.given_data(stage):
        own["data"] = f"the data set {run.data(stage).fingerprint[:16]}"  # It may have moved.
    settings = {"seed": run.experiment.seed} | flatten_dict({stage.name: own}, sep=".")
    for name in run.inputs(stage):
        settings |= _settings(run, run.experiment[name])
    return _as_json(settings)
