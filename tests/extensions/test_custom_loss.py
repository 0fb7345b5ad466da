"""What a custom loss gets from Uni-Stream. The other systems' tests check theirs."""

import shutil
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unistream_jax as us
from tests.conftest import ROOT


@us.register_part("test_projection")
class Projection(us.Head):
    @nn.compact
    def __call__(self, states):
        return nn.Dense(self.width)(states)


def match_teacher(objective, params, batch, forward):
    student = forward.heads["projection"](forward.hidden_states["asr"][0])
    teacher = forward.teachers["asr"].hidden_states["asr"][-1]
    kept = jax.random.bernoulli(forward.key, 0.9, student.shape[:2]) & (batch["asr"].segments > 0)
    return us.masked_term(jnp.square(student - teacher).mean(axis=-1), kept)


@pytest.fixture
def run(smoke, tmp_path):
    experiment = us.load_experiment(ROOT / "experiments/smoke.py")
    return us.run_experiment(experiment, shutil.copytree(smoke, tmp_path / "smoke"))


def test_a_loss_sees_every_layer_and_the_teachers(run):
    bench = us.Workbench(run, "unified")
    forward, backbone = bench.forward(), bench.start.parts["unistream"].backbone
    for task in ("asr", "tts"):
        shapes = [(*bench.batch()[task].tokens.shape, backbone.width)] * backbone.layers
        assert [x.shape for x in forward.hidden_states[task]] == shapes
        assert [x.shape for x in forward.teachers[task].hidden_states[task]] == shapes
    # The student starts as a copy of its TTS teacher.
    pair = (each.hidden_states["tts"][-1] for each in (forward, forward.teachers["tts"]))
    real = bench.batch()["tts"].segments > 0
    np.testing.assert_allclose(*(np.asarray(x)[real] for x in pair), atol=1e-3, rtol=1e-3)
    heads = {"projection": Projection(backbone.width)}
    norms = bench.gradient_norms(match_teacher, heads=heads)
    assert norms["backbone"] > 0 < norms["head.projection"] and norms["diffusion_head"] == 0


def test_a_head_trains_beside_lora_and_is_dropped_once_it_is_stale(run):
    unified = run.experiment["unified"]
    heads = {"projection": Projection(run.model("unified").parts["unistream"].backbone.width)}
    brief = replace(unified, start="unified", training=us.Training(2), validation_batches=0)
    tuned = replace(brief, name="tuned", lora=us.Lora(rank=2))
    tuned = us.with_terms(tuned, heads, match_teacher=match_teacher)
    later = replace(brief, name="later", start="tuned")
    stages = (*run.experiment.stages, tuned)
    run = us.run_experiment(replace(run.experiment, stages=stages), run.workdir)
    trained = run.model("tuned").params["head.projection"]["Dense_0"]
    assert list(us.load(run.output("tuned")).heads) == ["projection"]
    assert np.asarray(trained["bias"]).any()
    assert "head.projection" not in later.starting_point(run).parts
    again = us.with_terms(later, heads, match_teacher=match_teacher).starting_point(run)
    np.testing.assert_array_equal(
        again.params["head.projection"]["Dense_0"]["bias"], trained["bias"]
    )
