"""A grid of overrides, and the folder name of each of its points."""

import itertools
import json
import re
from collections.abc import Mapping

from unistream_jax.cluster.job import short_hash
from unistream_jax.errors import UserError

_LONGEST_FOLDER_NAME = 120


def sweep_points(axes: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Every combination of the axes' values, as overrides. No axes give one empty point."""
    choices = [[f"{name}={value}" for value in _values(name, text)] for name, text in axes.items()]
    return list(itertools.product(*choices))


def folder_name(point: tuple[str, ...]) -> str:
    """Depends on the point alone, so that a sweep can grow or be reordered and still resume."""
    overrides = sorted(point)
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]", "_", override) for override in overrides)
    if name == ",".join(overrides) and len(name) <= _LONGEST_FOLDER_NAME:
        return name
    return f"{name[:_LONGEST_FOLDER_NAME]}-{short_hash(json.dumps(overrides))}"


def _values(name: str, text: str) -> list[str]:
    if text.startswith("["):
        try:
            values = [v if isinstance(v, str) else json.dumps(v) for v in json.loads(text)]
        except ValueError as error:
            raise UserError(f"--sweep {name}: not a JSON list ({error})") from None
    else:
        values = text.split(",") if text else []
    if not values or len(set(values)) < len(values):
        raise UserError(f"--sweep {name} needs values that all differ, as in {name}=1,2")
    return values
