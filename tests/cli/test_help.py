"""`--help` and `--version`."""

import contextlib
import dataclasses
import io
import re
import runpy
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from tyro.conf import Positional

from tests.conftest import ROOT
from unistream_jax.cli.main import COMMANDS, main
from unistream_jax.cluster.options import Launch


class Terminal(io.StringIO):
    encoding = "utf-8"  # With it, tyro draws a box around the arguments.


def undescribed(command, show_help):
    """Returns the arguments whose entry has only their name, and perhaps their default."""
    with contextlib.redirect_stdout(Terminal()) as out, pytest.raises(SystemExit):
        show_help()
    lines = [line[2:-1].rstrip() for line in out.getvalue().splitlines() if line.startswith("│")]
    entries = [re.split(r"\s{2,}", entry) for entry in re.split(r"\n(?=\S)", "\n".join(lines))]
    assert len(entries) == len(dataclasses.fields(command)) + 1  # And --help itself.
    note = r"\((default:.*|required|repeatable.*)\)"
    # tyro describes a bare positional argument by its field's name.
    bare = {"", *(field.name.replace("_", "-") for field in dataclasses.fields(command))}
    return [name for name, *text in entries if re.sub(note, "", " ".join(text)).strip() in bare]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_of_a_command_is_described(name):
    assert undescribed(COMMANDS[name], lambda: main([*name.split(), "--help"])) == []


def test_every_argument_of_the_launcher_is_described(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run.py", "--help"])
    assert undescribed(Launch, runpy.run_path(str(ROOT / "launch/run.py"))["main"]) == []


def test_a_missing_description_is_noticed(monkeypatch):
    @dataclasses.dataclass
    class Bare:
        source: Positional[str]
        seed: int = 0
        limit: int = 1
        """A described option."""

    monkeypatch.setitem(COMMANDS, "bare", Bare)
    assert undescribed(Bare, lambda: main(["bare", "--help"])) == ["STR", "--seed INT"]


@pytest.mark.parametrize("option", ["-h", "--version"])
def test_help_does_not_import_jax(option):
    code = (
        f"from unistream_jax.cli.main import *; main(['{option}']); sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("installed", [True, False])
def test_the_version_is_the_packages(installed, monkeypatch, capsys):
    def version(name):
        if not installed:
            raise metadata.PackageNotFoundError(name)
        return {project["name"]: "7.8.9"}[name]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    monkeypatch.setattr(metadata, "version", version)
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"unistream {'7.8.9' if installed else project['version']}\n"
