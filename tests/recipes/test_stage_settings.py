"""A setting that a later release adds does not block a resume, unless it leaves its default."""

from dataclasses import dataclass, make_dataclass

import pytest

from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import Experiment, Stage
from unistream_jax.recipes.runner import run_experiment


@dataclass(frozen=True)
class Average:
    decay: float = 0.0


def release(*added, **values):
    """An experiment whose stage, nested config and list items all have the `added` fields."""
    item = make_dataclass("Item", [("size", int, 1), *added], frozen=True)
    own = [("inner", item), ("items", tuple), *added]
    methods = {"output": "out", "run": lambda self, run: run.output(self.name).write_text("made")}
    kind = make_dataclass("Own", own, bases=(Stage,), namespace=methods, frozen=True, kw_only=True)
    inner, listed = (item(**values.get(place, {})) for place in ("inner", "items"))
    return Experiment((kind(name="a", inner=inner, items=(listed,), **values.get("top", {})),))


@pytest.mark.parametrize("place", ["top", "inner", "items"])
@pytest.mark.parametrize(("default", "other"), [(0, 1), (None, 1), (Average(), Average(0.9))])
def test_a_new_setting(tmp_path, capsys, place, default, other):
    run_experiment(release(), tmp_path)
    added = "new", object, default
    run_experiment(release(added), tmp_path)
    assert "a: already done" in capsys.readouterr().err
    with pytest.raises(UserError, match="was made with"):
        run_experiment(release(added, **{place: {"new": other}}), tmp_path)
