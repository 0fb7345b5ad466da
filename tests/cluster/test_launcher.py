import ast
import inspect
import itertools
import json
from pathlib import Path

import pytest

from unistream_jax.cli.training import PlanCommand, Train
from unistream_jax.cluster.options import Launch
from unistream_jax.errors import UserError

GKE = {"target": "gke", "workdir": "gs://bucket/w", "image": "image"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": ("record.number=1,two",)}, "record.number=two"),
        ({"sweep": ("record.numbr=1,2",)}, "did you mean record.number"),
        ({"sweep": ("seed=1,1",)}, "all differ"),
        ({"sweep": ("seed=1", "seed=2")}, "twice"),
        ({"sweep": ("seed=[1,",)}, "not a JSON list"),
        ({"sweep": ("seed",)}, "name=value"),
        ({"env": ("A B=1",)}, "not the name"),
        ({"workdir": "s3://bucket/w"}, "neither a local path"),
        ({"hardware": "h100x16"}, "choose a cluster with --target"),
        ({"hardware": "h100x8", "target": "vertex"}, "use --target gke"),
        ({"hardware": "v5e-8", "target": "slurm"}, "use --target gke"),
        ({"sbatch": ("partition=gpu",)}, "--sbatch is for --target slurm"),
        (GKE | {"image": "", "hardware": "v4-8"}, "ACCELERATOR=tpu"),
        (GKE | {"workdir": "runs/a"}, "runs/a: a job on gke cannot use"),
        (GKE | {"workdir": "/mnt/../w", "volume": ("disk=/mnt",)}, "cannot use"),
        (GKE | {"data": "/mnt2/data", "volume": ("disk=/mnt",)}, "/mnt2/data: "),
        (GKE | {"overrides": ("data=corpus",)}, "corpus: a job on gke"),
        (GKE | {"overrides": ("record.text=" + "x" * 50_000,)}, "too long"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(bench, options, message):
    with pytest.raises(UserError, match=message):
        bench.launch(**options)
    assert not bench.records()


@pytest.mark.parametrize(
    ("hardware", "key"),
    [("a100x16", "leader"), ("l4", "leader"), ("a100-80gbx8", "spec"), ("h100x8", "spec")],
)
def test_xm_goes_to_vertex_only_with_what_it_can_request(bench, capsys, hardware, key):
    bench.launch(xm=True, hardware=hardware, workdir="gs://bucket/w", dry_run=True)
    assert key in json.loads(capsys.readouterr().out)


def test_the_script_reports_a_mistake_in_one_line(bench):
    launcher = bench.start(bench.experiment, "--workdir", "w", "--hardware", "v9-8")
    _, errors = launcher.communicate(timeout=60)
    assert launcher.returncode == 1
    [line] = errors.splitlines()
    assert line.startswith("error: no hardware 'v9-8'")


def test_a_batch_too_small_for_the_hardware_is_enlarged_and_the_launcher_says_so(bench, capsys):
    options = {"hardware": "v5e-256", "xm": True, "dry_run": True, "workdir": "gs://bucket/run"}
    options["experiment"] = Path(__file__).parents[2] / "experiments/smoke.py"
    assert bench.launch(**options, overrides=()) == 0
    out, err = capsys.readouterr()
    assert "batch_multiple=32" in out and "too small for 256 devices" in err
    with pytest.raises(UserError, match="use a multiple of 256, or batch_multiple=32"):
        bench.launch(**options, overrides=("batch_multiple=2",))


@pytest.mark.parametrize("command", [Launch, PlanCommand, Train])
def test_every_option_has_a_description(command):
    body = ast.parse(inspect.getsource(command)).body[0].body
    for node, following in itertools.pairwise([*body, None]):
        assert not isinstance(node, ast.AnnAssign) or isinstance(following, ast.Expr), (
            node.target.id
        )
