"""What the launcher's tests share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from unistream_jax.cluster.launcher import run_launch
from unistream_jax.cluster.options import Launch

HERE = Path(__file__).parent
EXPERIMENT = HERE / "recording_experiment.py"
AWKWARD = (
    """a b 'c' "d" $(echo e) `f` $(HOME) $$ $HOME %j %% {} {0} \\n é ; *\r\nSCRIPT\n#SBATCH -x"""
)


class Bench:
    """A folder to launch from, with stand-ins for `train` and for the schedulers' commands."""

    def __init__(self, folder):
        self.folder = folder
        self.workdir = folder / f"work {AWKWARD}"
        self.experiment = Path(shutil.copy(EXPERIMENT, folder / "my 'run' $(HOME) %j.py"))
        self.override = f"record.text={AWKWARD}"
        for name in ("records", "bin", "stand_in/unistream_jax"):
            (folder / name).mkdir(parents=True)
        (folder / "stand_in/unistream_jax/__init__.py").touch()
        shutil.copy(HERE / "stand_in.py", folder / "stand_in/unistream_jax/__main__.py")
        self.env = (
            f"PYTHONPATH={folder / 'stand_in'}",
            f"RECORDS={folder / 'records'}",
            f"NOTE={AWKWARD}",
        )

    def launch(self, act="0", **options):
        defaults = {
            "experiment": self.experiment,
            "workdir": str(self.workdir),
            "overrides": (self.override,),
            "env": (*self.env, f"ACT={act}"),
        }
        return run_launch(Launch(**defaults | options))

    def start(self, *arguments):
        """The script itself, in a process of its own."""
        command = [sys.executable, HERE.parents[1] / "launch/run.py", *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def program(self, name, script):
        (self.folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def records(self):
        return [json.loads(p.read_text()) for p in sorted(self.folder.glob("records/*.json"))]

    def assert_arrived_unchanged(self, record, workdir=None):
        command, experiment, *rest = record["arguments"]
        assert (command, Path(experiment).name) == ("train", self.experiment.name)
        assert rest == ["--workdir", workdir or str(self.workdir), self.override]
        assert record["source"] == EXPERIMENT.read_text()
        assert record["environment"]["NOTE"] == AWKWARD

    def run_container(self, arguments, environment):
        """Starts the Dockerfile's entry point where the experiment file does not exist."""
        self.experiment.unlink(missing_ok=True)
        last_line = (HERE.parents[1] / "Dockerfile").read_text().splitlines()[-1]
        entry = json.loads(last_line.removeprefix("ENTRYPOINT"))
        command = [sys.executable, *entry[entry.index("python") + 1 :], *arguments]
        subprocess.run(command, env=os.environ | environment, check=True)
        return self.records()[-1]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in ("UNISTREAM_IMAGE", "GOOGLE_CLOUD_BUCKET_NAME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("kubectl", "sbatch", "srun", "squeue", "scontrol"):  # Never the real ones.
        bench.program(name, "echo unexpected call >&2; exit 1")
    return bench
