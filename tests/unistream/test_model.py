from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.toys import random_weights
from tests.unistream import toys
from unistream_jax.layers.execution import Execution
from unistream_jax.train.step import weighted_loss
from unistream_jax.unistream import diffusion
from unistream_jax.unistream.batches import RowShape, pack_row, stack_rows
from unistream_jax.unistream.model import Sampling, UniStream
from unistream_jax.unistream.objective import batch_work
from unistream_jax.unistream.presets import PRESETS

KEY = jax.random.key(0)
PARAMS = random_weights(toys.MODEL.init_params)
TEACHERS = {
    "asr": random_weights(toys.MODEL.init_params, 1),
    "tts": random_weights(toys.MODEL.init_params, 2),
}


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def test_the_large_presets_have_vibevoices_sizes():
    params = jax.eval_shape(UniStream(PRESETS["1.5b"]).init_params, KEY)
    assert size(params["backbone"]) + size(params["embedding"]) == 1_543_714_304
    assert size(params["acoustic_connector"]) == 2_462_208
    assert size(params["semantic_connector"]) == 2_560_512
    assert size(params["diffusion_head"]) == 123_279_360
    params = jax.eval_shape(UniStream(PRESETS["7b"]).init_params, KEY)
    assert size([params[part] for part in ("backbone", "embedding", "lm_head")]) == 7_615_616_512


@jax.jit
def terms_and_gradients(batch):
    def loss(params):
        terms = toys.objective(TEACHERS)(params, TEACHERS, batch, KEY)
        return weighted_loss(terms, {}), terms

    return jax.grad(loss, has_aux=True)(PARAMS)


def test_packed_equals_unpacked():
    packed = terms_and_gradients(toys.batch([[0, 1], [], [3, 2], []]))
    unpacked = terms_and_gradients(toys.batch([[2], [0], [1], [3]]))
    chex.assert_trees_all_close(packed, unpacked, rtol=1e-4, atol=1e-4)
    assert all(term.total > 0 for term in packed[1].values())


def test_an_empty_batch_gives_zeros():
    assert not any(
        leaf.any() for leaf in jax.tree.leaves(terms_and_gradients(toys.batch([[]] * 4)))
    )


def test_a_teacher_that_equals_its_student_teaches_nothing():
    same = dict.fromkeys(TEACHERS, PARAMS)
    terms = jax.jit(toys.objective(same).__call__)(PARAMS, same, toys.batch([[0, 1]]), KEY)
    for name in ("velocity_kd", "stop_kl", "asr_kd"):
        assert terms[name].weight > 0 and abs(terms[name].total) < 1e-5


def test_the_head_is_conditioned_on_the_position_before_its_frame():
    rows = toys.batch([[0]])["tts"]
    slots = rows.frame_slots[0, rows.frame_mask[0]]

    def loss(semantic):
        batch = {"tts": rows._replace(semantic=semantic)}
        return toys.objective()(PARAMS, {}, batch, KEY)["diffusion"].total

    used = np.abs(jax.jit(jax.grad(loss))(rows.semantic)[0, slots]).sum(axis=-1) > 0
    assert used.tolist() == [True] * (len(slots) - 1) + [False]


def test_bfloat16_stays_near_float32():
    objective = toys.objective(model=UniStream(toys.NETWORK, jnp.bfloat16))
    low = jax.jit(objective.__call__)(PARAMS, {}, toys.batch([[0, 1], [], [3, 2], []]), KEY)
    _, exact = terms_and_gradients(toys.batch([[0, 1], [], [3, 2], []]))
    for name in ("diffusion", "stop_ce", "asr_ce"):
        assert low[name].total.dtype == jnp.float32
        assert 0 < abs(low[name].total / exact[name].total - 1) < 0.03


def gradient_of(model):
    objective = toys.objective(TEACHERS, model)
    return jax.grad(
        lambda params, batch: weighted_loss(objective(params, TEACHERS, batch, KEY), {})
    )


@pytest.mark.parametrize(("remat", "unroll"), [("none", True), ("matmuls", False)])
@pytest.mark.slow
def test_remat_and_unrolling_change_no_gradient(remat, unroll):
    network = replace(toys.NETWORK, backbone=replace(toys.NETWORK.backbone, unroll=unroll))
    batch = toys.batch([[0, 1], [], [3, 2], []])
    found = jax.jit(gradient_of(UniStream(network, execution=Execution(remat))))(PARAMS, batch)
    chex.assert_trees_all_close(found, terms_and_gradients(batch)[0], rtol=1e-4, atol=1e-4)


def test_each_remat_policy_recomputes_more_than_the_one_before():
    def products(remat):
        model, tokens = UniStream(toys.NETWORK, execution=Execution(remat)), np.zeros((1, 8), int)
        gradient = jax.grad(lambda params: model.with_params(params)(tokens).sum())
        return jax.jit(gradient).lower(PARAMS).as_text().count("dot_general")

    counts = [products(remat) for remat in ("none", "matmuls", "attention", "full")]
    assert np.diff(counts).tolist() == [1, 2, 5]  # Scores; gate and up; q, k, v, values and o.


def test_tasks_with_batches_of_different_shapes_share_a_pass_and_not_their_rows():
    batch = toys.batch([[0, 1], [], [3, 2], [4]])
    batch["asr"] = stack_rows(
        [pack_row([toys.example("asr", i)], RowShape(40, 20, 0)) for i in range(6)]
    )
    terms = jax.jit(lambda batch: toys.objective()(PARAMS, {}, batch, KEY))
    apart = terms({"asr": batch["asr"]}) | terms({"tts": batch["tts"]})
    chex.assert_trees_all_close(terms(batch), apart, rtol=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 5, 10, 20])
def test_the_solver_is_diffusers_dpm_solver(steps):
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    reference = diffusers.DPMSolverMultistepScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction"
    )
    reference.set_timesteps(steps)
    start = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    x = torch.tensor(start)
    for time in reference.timesteps:
        x = reference.step(torch.sin(2 * x + time / 300), time, x).prev_sample
    times = diffusion.solver_times(steps)
    found = diffusion.solve(lambda x, t: jnp.sin(2 * x + t / 300), start, times, steps, "velocity")
    assert np.linalg.norm(found - x.numpy()) < 1e-4 * np.linalg.norm(x)


def test_guidance_weights():
    assert Sampling().branch_weights == (4, -1, -2)
    assert Sampling(text_guidance=1.5, voice_guidance=1.5).branch_weights == (1.5, 0, -0.5)


def test_the_schedule_and_solver_times_are_vibevoices():
    variances = diffusion.SIGNAL[[0, 500, 999]] ** 2
    np.testing.assert_allclose(variances, [0.9999587, 0.4922852, 2.43e-9], rtol=1e-3)
    assert diffusion.solver_times(10).tolist() == [999, 899, 799, 699, 599, 500, 400, 300, 200, 100]


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
def test_the_solver_carries_noise_to_a_known_gaussian(prediction):
    mean, spread, start = 2.0, 0.5, jnp.array([-1.0, 0.0, 1.5])

    def ideal(x, time):
        a, s = jnp.asarray(diffusion.SIGNAL)[time], jnp.asarray(diffusion.NOISE)[time]
        clean = mean + a * spread**2 * (x - a * mean) / ((a * spread) ** 2 + s**2)
        return diffusion.add_noise(clean, (x - a * clean) / s, time, prediction)[1]

    result = diffusion.solve(ideal, start, diffusion.solver_times(40), 40, prediction)
    # A first-order solver misses by 0.04.
    np.testing.assert_allclose(result, mean + spread * start, atol=0.01)


def test_the_useful_flops_of_full_rows_are_nearly_all_that_xla_counts():
    backbone = replace(PRESETS["0.5b"].backbone, layers=2, unroll=True)
    network = replace(
        PRESETS["0.5b"],
        backbone=backbone,
        special_tokens=toys.NETWORK.special_tokens,
        vocabulary=4096,
    )
    model = UniStream(network, execution=Execution("none", "xla"))
    objective = toys.objective(["asr", "tts"], model)
    batch = {}
    for task in ("asr", "tts"):
        example = toys.example(task, 1)
        batch[task] = stack_rows(
            [pack_row([example], RowShape.needed(example.sequence, task == "tts"))]
        )
    params = jax.eval_shape(model.init_params, KEY)
    gradient = jax.grad(
        lambda p, t: weighted_loss(objective(p, dict.fromkeys(batch, t), batch, KEY), {})
    )
    counted = jax.jit(gradient).lower(params, params).cost_analysis()["flops"]
    assert 0.93 < batch_work(objective, batch).flops / counted <= 1
