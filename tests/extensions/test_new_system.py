"""A system from outside the package trains, exports and loads, and its folder runs no code."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import unistream_jax as us
from tests.conftest import ROOT
from tests.extensions import denoiser


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return us.run_experiment(denoiser.experiment(), tmp_path_factory.mktemp("denoiser"))


def load_elsewhere(folder, **variables):
    code = "import sys, unistream_jax as us; print(us.load(sys.argv[1]).title)"
    command, environment = [sys.executable, "-c", code, folder], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)


def test_it_trains_exports_and_loads(run):
    model = us.load(run.output("export"))
    clean = us.DataSet(run.output("corpus"))["train"].audio(0)
    noisy = (clean + np.random.default_rng(0).normal(0, 0.1, len(clean))).astype(np.float32)
    assert isinstance(model, denoiser.Denoiser)
    assert np.mean((model(noisy) - clean) ** 2) < 0.5 * np.mean((noisy - clean) ** 2)


def test_another_process_needs_the_plugin(run):
    refused = load_elsewhere(run.output("export"))
    assert "needs the model part 'denoiser/filter', which is not registered" in refused.stderr
    opened = load_elsewhere(run.output("export"), UNISTREAM_PLUGINS="tests.extensions.denoiser")
    assert opened.stdout == "Denoiser\n", opened.stderr


def test_an_installed_package_is_found_by_its_entry_point(run, tmp_path):
    (info := tmp_path / "denoiser-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: denoiser\nVersion: 1\n")
    points = "[unistream_jax.plugins]\ndenoiser = tests.extensions.denoiser\n"
    (info / "entry_points.txt").write_text(points)
    assert load_elsewhere(run.output("export"), PYTHONPATH=str(tmp_path)).stdout == "Denoiser\n"


@pytest.mark.parametrize("name", ["planted", "planted/Part", "planted.Part", "planted:Part"])
def test_a_folder_cannot_name_a_module_to_import(run, tmp_path, monkeypatch, name):
    folder = shutil.copytree(run.output("export"), tmp_path / "model")
    (folder / "planted.py").write_text("class Part: pass")
    header = json.loads((folder / "config.json").read_text())
    header["parts"]["filter"]["type"] = name
    (folder / "config.json").write_text(json.dumps(header))
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(us.UserError, match="not registered"):
        us.load(folder)
    assert "planted" not in sys.modules


def test_built_in_names_are_reserved():
    with pytest.raises(us.UserError, match="reserved"):
        us.register_part("spectral")(denoiser.FilterConfig)


def test_a_part_that_is_not_registered_is_refused_before_training(tmp_path):
    @dataclass(frozen=True)
    class Longer(denoiser.FilterConfig):
        taps: int = 21

    corpus, stage, _ = denoiser.experiment().stages
    with pytest.raises(us.UserError, match=r"Longer needs `@us\.register_part"):
        us.run_experiment(us.Experiment((corpus, replace(stage, model=Longer()))), tmp_path)
    assert not (tmp_path / "filter").exists()


@us.register_part("test_gain")
class Gain(us.Head):
    start: float = 0.0

    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.constant(self.start), ())


def test_a_plain_function_as_the_objective_takes_heads_too(run):
    def double(objective, params, batch, forward):
        error = (forward.heads["gain"](batch["clean"]) - 2 * batch["clean"]) ** 2
        return us.masked_term(error, jnp.ones(error.shape, bool))

    bench = us.Workbench(run, "filter")
    trial = bench.train(300, heads={"gain": Gain(width=1, start=1.0)}, double=double)
    assert us.load(trial.export()).heads["gain"](np.ones(1)) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"mse": lambda *_: us.Term(0.0, 1.0)}, "already has a term 'mse'"),
        ({"mine": lambda *_: 0.0}, "must return a `Term`"),
    ],
)
def test_a_wrong_loss_is_named(run, terms, cause):
    with pytest.raises(us.UserError, match=cause):
        us.Workbench(run, "filter").train(2, **terms)
