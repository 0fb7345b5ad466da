import json
import math
import re

import jax
import jax.numpy as jnp
import pytest

from tests.conftest import ROOT
from unistream_jax.cli.main import main
from unistream_jax.losses.term import Term
from unistream_jax.recipes.experiment import DryRun
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.train.config import Training
from unistream_jax.train.costs import estimate_memory, step_flops
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.unistream.stages import UniStreamStage

PAPER, SMOKE = ROOT / "experiments/paper/tts_time_aligned.py", ROOT / "experiments/smoke.py"


def plan(capsys, *arguments):
    status = main(["plan", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_the_plan_of_a_paper_run(capsys):
    status, out, _ = plan(capsys, PAPER, "--hardware", "h100x8", "--mfu", "0.5", "--json")
    (stage,) = json.loads(out)["stages"]
    assert status == 0 and stage["trained_parameters"] == 1_672_016_384
    assert stage["memory"]["optimiser"] == pytest.approx(8 * 1_672_016_384 / 8, rel=0.01)
    assert all("fsdp" in array["axes"] for array in stage["arrays"])
    # Six FLOPs for each weight of the layers and token, and a tenth to a fifth more for the rest.
    assert 1.1 < stage["flops_per_step"] / (6 * 1.31e9 * 8 * 1152) < 1.2
    assert stage["seconds_per_step"] == pytest.approx(stage["flops_per_step"] / (0.5 * 8 * 989e12))


@pytest.mark.parametrize(
    ("arguments", "mesh", "whole", "bottleneck"),
    [
        (["h100x8"], [1, 8, 1], True, "compute"),
        (["h100x32"], [4, 8, 1], True, "communication"),
        (["h100x32", "parallelism.fsdp=all"], [1, 32, 1], True, "communication"),
        (["l4x2", "--mfu", "1"], [1, 2, 1], False, "compute"),
        (["v5e-256"], [1, 256, 1], True, "compute"),
    ],
)
def test_the_sharding_suits_the_hardware(capsys, arguments, mesh, whole, bottleneck):
    found = json.loads(plan(capsys, PAPER, "--json", "--hardware", *arguments)[1])
    (stage,) = found["stages"]
    assert list(found["mesh"].values()) == mesh
    assert (stage["whole_weights"], stage["bottleneck"]) == (whole, bottleneck)
    assert stage["seconds_per_step"] == max(stage["seconds"].values())


def test_slow_input_is_named_and_the_recipe_stands_beside_the_run(capsys, monkeypatch):
    monkeypatch.setattr(UniStreamStage, "input_seconds", lambda *_: 2 * 416)
    status, out, _ = plan(capsys, PAPER, "--hardware", "h100x16")
    assert status == 0 and "2,000.0 ms, and 20.8 h for 37,500 steps; the bottleneck is input" in out
    assert re.search(r"tts +tts\.rows +8 +75,000 +1e-05 +16 +37,500 +1.41e-05", out)


def test_flops_count_each_trip_of_a_loop_and_the_backward_pass():
    def objective(params, constants, batch, key):
        x, _ = jax.lax.scan(lambda x, w: (x @ w, None), batch, params["w"])
        return {"sum": Term(x.sum(), jnp.ones(()))}

    learner = Learner(lambda key: {"w": jnp.ones((5, 16, 16))}, objective)
    flops = step_flops(Trainer(learner, Training(1), devices=1), jnp.ones((8, 16)))
    assert flops == 3 * 5 * 2 * 8 * 16 * 16


def test_every_training_stage_is_shown_and_a_job_that_is_too_large_is_refused(capsys):
    status, out, err = plan(capsys, SMOKE, "--hardware", "l4", "unified.tts.row_length=65536")
    assert re.findall(r"^(\w+): [\d,]+ trained", out, re.MULTILINE) == [
        "tokenizer",
        "tts",
        "asr",
        "unified",
    ]
    assert status == 1 and "unified needs about" in err and "remat=full" in err


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--hardware", "v5e-256", "batch_multiple=2"], "a multiple of 256, or batch_multiple=32"),
        (["--hardware", "h100x8", "parallelism.fsdp=3"], "must be one of 1, 2, 4, 8"),
        (["--hardware", "h100x8", "tts.training.accumulation=3", "tts.batch_multiple=1"], "of 24"),
        (["--hardware", "v5e-8", "--compile"], "--compile is for NVIDIA hardware"),
        (["--hardware", "h100", "--mfu", "40"], "between 0 and 1"),
    ],
)
def test_what_does_not_divide_is_refused_with_what_would(capsys, arguments, advice):
    status, out, err = plan(capsys, PAPER, *arguments)
    assert (status, out) == (1, "") and advice in err


@pytest.fixture(scope="module")
def compiled_step():
    """The 1.5B's real step, compiled for 8 simulated devices. It is never run."""
    run = DryRun(
        load_experiment(PAPER, ["tts.training.attention=xla", "parallelism.weights=sharded"])
    )
    trainer, batch = run.experiment["tts"].dry_run(run, jax.devices())
    return trainer, batch, trainer.trace(batch).lower().compile()


@pytest.mark.slow
def test_the_memory_estimate_is_near_xlas_analysis(compiled_step):
    trainer, batch, compiled = compiled_step
    xla, estimate = compiled.memory_analysis(), estimate_memory(trainer, batch)
    assert estimate["weights"] + estimate["optimiser"] == pytest.approx(
        xla.argument_size_in_bytes, rel=0.01
    )
    assert (
        0.9 < sum(estimate.values()) / (xla.argument_size_in_bytes + xla.temp_size_in_bytes) < 1.4
    )


@pytest.mark.slow
def test_the_fsdp_step_holds_no_replicated_weights_optimiser_state_or_batch(compiled_step):
    trainer, _, compiled = compiled_step
    leaves = jax.tree.leaves(trainer.abstract_state)
    for shardings in (compiled.input_shardings[0][0], compiled.output_shardings[0]):
        for leaf, sharding in zip(leaves, jax.tree.leaves(shardings), strict=True):
            assert leaf.size < 1e5 or math.prod(sharding.shard_shape(leaf.shape)) == leaf.size // 8
    # Inside the step, one layer's weights are gathered at a time: never the stack of all 28.
    shapes = {
        tuple(map(int, dims.split(",")))
        for dims in re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    }
    assert (28, 192, 8960) in shapes
    assert not shapes & {leaf.shape for leaf in leaves if leaf.ndim == 3}
    activations = {s for s in shapes if s[-1] in (1536, 4608, 8960) and math.prod(s) > 1e6}
    assert not [shape for shape in activations if shape[0] == 8]  # All eight devices' rows.
