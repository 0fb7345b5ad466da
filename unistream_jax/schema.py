"""Checked conversion between JSON values and typed dataclasses."""

import dataclasses
import functools
import json
from typing import Any, cast

from unistream_jax.errors import UserError


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic  # Late: models and benchmarks run without it.

    return pydantic.TypeAdapter(kind)


def _own_fields(config: Any) -> list[dataclasses.Field[Any]]:
    """Flax gives each module two fields of its own."""
    skipped = ("parent", "name") if hasattr(config, "bind") else ()
    return [field for field in dataclasses.fields(config) if field.name not in skipped]


def to_json(config: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass or a Flax module as JSON values."""
    values = {field.name: getattr(config, field.name) for field in _own_fields(config)}
    try:
        return json.loads(json.dumps(values, default=dataclasses.asdict))
    except TypeError:
        raise UserError(f"{type(config).__name__}: its fields must be JSON values") from None


def parse[T](kind: type[T], value: Any, origin: str, ignore_unknown: bool = False) -> T:
    """Builds `kind` from JSON values. An error names `origin` and the first wrong field."""
    import pydantic

    if hasattr(kind, "bind"):  # Pydantic cannot describe a Flax module, only its fields.
        own = [(x.name, x.type, dataclasses.field(default=x.default)) for x in _own_fields(kind)]
        plain = dataclasses.make_dataclass(kind.__name__, own, kw_only=True, module=kind.__module__)
        return kind(**vars(parse(plain, value, origin)))
    try:
        return _adapter(cast(Any, kind)).validate_python(
            value, extra="ignore" if ignore_unknown else "forbid"
        )
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        cause = problem["msg"].removeprefix("Value error, ")
        raise UserError(": ".join(filter(None, [origin, field, cause]))) from None


def require_positive(config: object, *names: str) -> None:
    """Refuses a config whose named fields are not above zero."""
    for name in names:
        if not getattr(config, name) > 0:
            raise UserError(f"{name} must be above 0, not {getattr(config, name)}")


def require_range(config: object, low: float, high: float, *names: str) -> None:
    """Refuses a config whose named fields lie outside `low..high`."""
    for name in names:
        if not low <= getattr(config, name) <= high:
            raise UserError(f"{name} must lie in {low}..{high}, not {getattr(config, name)}")
