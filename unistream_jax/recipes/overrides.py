"""Loads an experiment file and applies `name=value` overrides to it."""

import dataclasses
import difflib
import json
import runpy
import traceback
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.errors import UserError, first_line
from unistream_jax.recipes.experiment import DataStage, Experiment

_Changes = dict[tuple[str, ...], str]


def load_experiment(path: str | Path, overrides: Sequence[str] = ()) -> Experiment:
    """Runs a Python file that defines `experiment()`, and applies the overrides to its result."""
    if not (path := Path(path)).is_file():
        raise UserError(f"{path}: no such experiment file")
    try:
        make = runpy.run_path(str(path)).get("experiment")
        experiment = make() if callable(make) else None
        if not isinstance(experiment, Experiment):
            raise UserError("must define a function experiment() that returns an Experiment")
        return apply_overrides(experiment, overrides)
    except Exception as error:  # Whatever the file raises is its author's to fix.
        frames = traceback.extract_tb(error.__traceback__)
        line = "".join([f":{frame.lineno}" for frame in frames if frame.filename == str(path)][-1:])
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{path}{line}: {kind}{first_line(error)}") from None


def apply_overrides(experiment: Experiment, overrides: Sequence[str]) -> Experiment:
    """Applies overrides such as `tts.training.steps=100`, which start with a stage or a field."""
    changes: _Changes = {}
    for override in overrides:
        name, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"the override '{override}' must have the form name=value")
        changes[tuple(name.replace("-", "_").split("."))] = value
    names = [".".join(path) for path in changes]
    stages = tuple(_replace(s, _take(changes, s.name), f"{s.name}.") for s in experiment.stages)
    experiment = dataclasses.replace(experiment, stages=stages)
    experiment = _replace(experiment, changes, "", also_known=[stage.name for stage in stages])
    for name in names:
        _require_effect(experiment, name)
    return experiment


def _require_effect(experiment: Experiment, name: str) -> None:
    for stage in experiment.stages:
        if any(f"{name}.".startswith(f"{stage.name}.{each}.") for each in stage.derived):
            raise UserError(f"{name} has no effect, as the stage works it out from its inputs")
    if name.startswith("corpus.") and experiment.data:
        raise UserError(f"{name} has no effect, as --data takes that stage's place")
    readers = [stage for stage in experiment.stages if isinstance(stage, DataStage)]
    makes_data = len(experiment.running_stages) < len(experiment.stages)
    if name == "data" and (readers or makes_data) and all(stage.data for stage in readers):
        raise UserError("--data has no effect, as no stage reads it")


def _take(changes: _Changes, name: str) -> _Changes:
    return {path[1:]: changes.pop(path) for path in list(changes) if path[:1] == (name,)}


def _replace(config: Any, changes: _Changes, prefix: str, also_known: Sequence[str] = ()) -> Any:
    """All of a config's changes go in together, since it may check them against each other."""
    if not changes:
        return config
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        raise UserError(f"{prefix[:-1]} has no settings below it")
    hints, updates = typing.get_type_hints(type(config)), {}
    hidden = ("stages", "recipe") if isinstance(config, Experiment) else ("stages",)
    names = [field.name for field in dataclasses.fields(config) if field.name not in hidden]
    for name in names:
        below = _take(changes, name)
        if () in below:
            updates[name] = _parse(hints[name], below.pop(()), prefix + name)
        current = updates.get(name, getattr(config, name))
        if (
            below
            and isinstance(current, dict)
            and any(map(dataclasses.is_dataclass, current.values()))
        ):  # Model parts.
            parts = {
                n: _replace(x, _take(below, n), f"{prefix}{name}.{n}.") for n, x in current.items()
            }
            for path in below:
                raise UserError(f"there is no setting '{prefix}{name}.{path[0]}'")
            updates[name] = parts
        elif below and isinstance(current, dict):
            entries = {".".join(path): text for path, text in below.items()}
            updates[name] = current | schema.parse(hints[name], entries, prefix + name)
        elif below:
            updates[name] = _replace(current, below, f"{prefix}{name}.")
    for path in changes:
        known, name = [*also_known, *names], "".join(path[:1])
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {prefix}{close[0]}?" if close else f"choose from {', '.join(known)}"
        raise UserError(f"there is no setting '{prefix}{name}'; {hint}")
    try:
        return dataclasses.replace(config, **updates)
    except UserError as error:
        raise UserError(f"{prefix[:-1] or 'experiment'}: {error}") from None


def _parse(kind: Any, text: str, name: str) -> Any:
    value: Any = text
    if kind is not str and text.lower() in ("none", "null"):
        value = None
    elif kind is not str and text.startswith(("[", "{")):
        try:
            value = json.loads(text)
        except ValueError as error:
            raise UserError(f"{name}: not valid JSON ({error})") from None
    return schema.parse(kind, value, f"{name}={text}")
