"""The package's public names, and rules of its layout that import-linter does not check."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from unistream_jax.registry import BUILT_IN_SYSTEMS

EXPERIMENTS = [
    path
    for folder in ("experiments", "experiments/paper", "experiments/ablations")
    for path in sorted((ROOT / folder).glob("*.py"))
]


@pytest.mark.parametrize("package", ["", *(f".{name}" for name in BUILT_IN_SYSTEMS)])
def test_every_public_name_exists_and_is_described(package):
    module = importlib.import_module(f"unistream_jax{package}")
    for name in module.__all__:
        found = getattr(module, name)
        if callable(found) and getattr(found, "__module__", "").startswith("unistream_jax"):
            # A dataclass without a docstring gets its signature as one.
            assert found.__doc__ and not found.__doc__.startswith(f"{name}("), name


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_experiment_needs_at_most_three_imports(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    assert sum(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes) <= 3


@pytest.mark.parametrize("system", BUILT_IN_SYSTEMS)
def test_a_systems_tests_import_no_other_system(system):
    others = "|".join(set(BUILT_IN_SYSTEMS) - {system})
    pattern = re.compile(rf"(unistream_jax|tests)(\.| import )({others})\b")
    assert not [
        x.name for x in (ROOT / "tests" / system).glob("*.py") if pattern.search(x.read_text())
    ]


def test_importing_the_package_and_its_systems_loads_no_jax():
    systems = ", ".join(BUILT_IN_SYSTEMS)
    code = f"import sys; from unistream_jax import {systems}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
