import functools
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.toys import random_weights
from tests.unistream import toys
from unistream_jax.errors import UserError
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.mesh import device_bytes
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer

PARAMS = random_weights(toys.MODEL.init_params)
TEACHERS = {"tts": random_weights(toys.MODEL.init_params, 1)}
LEARNER = Learner(
    toys.MODEL.init_params,
    toys.objective(TEACHERS),
    {"asr_token_errors": 0.0},
    warm_start=PARAMS,
    constants=TEACHERS,
    frozen=lambda name: name.startswith(("latent_", "semantic_connector")),
)
# Rows differ in how much they supervise, so a mean of means would be wrong.
BATCHES = [toys.batch([[n], [], [n + 1, n + 2], [n + 3], [], [], [n + 4], [n + 5]]) for n in (0, 6)]


@functools.cache
def trainer(devices=1, accumulation=1, **parallelism):
    config = Training(10, 1e-3, weight_decay=0.1, accumulation=accumulation)
    return Trainer(LEARNER, config, Parallelism(**parallelism), devices=jax.devices()[:devices])


def two_steps(trainer):
    state, history = trainer.init_state(), []
    for batch in BATCHES:
        state, metrics = trainer.step(state, batch)
        history.append(metrics)
    return state, history


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 8, "fsdp": 2, "tensor": 2},
        {"devices": 8, "pmap": True},
        {"devices": 8, "fsdp": 4, "weights": "whole"},
        {"devices": 8, "fsdp": "auto", "weights": "sharded"},
        {"accumulation": 4},
        {"devices": 4, "fsdp": 4, "accumulation": 2},
        {"devices": 2, "pmap": True, "accumulation": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_sharding_pmap_and_accumulation_equal_one_large_batch_on_one_device(settings, compilations):
    expected, expected_history = jax.device_get(two_steps(trainer()))
    state, history = two_steps(trainer(**settings))
    chex.assert_trees_all_close(jax.device_get(history), expected_history, rtol=1e-4)
    chex.assert_trees_all_close(jax.device_get(state.optimizer), expected.optimizer, atol=1e-5)
    chex.assert_trees_all_close(jax.device_get(state.params), expected.params, atol=2e-4)
    assert compilations.count("jit(train_step)") <= 2  # This trainer's and the reference's.
    compilations.clear()
    trainer(**settings).step(state, BATCHES[0])
    assert not compilations


def test_state_is_created_sharded_and_stays_so():
    sharded = trainer(devices=8, fsdp=2, tensor=2)
    for state in (sharded.init_state(), two_steps(sharded)[0]):
        kernels = [
            leaf
            for path, leaf in jax.tree.leaves_with_path(state)
            if jax.tree_util.keystr(path, simple=True).endswith(("kernel", "embedding"))
        ]
        assert len(kernels) > 60  # Parameters and both of Adam's moments.
        assert all(4 * leaf.addressable_shards[0].data.size == leaf.size for leaf in kernels)


@pytest.mark.parametrize(("weights", "parts"), [("auto", 1), ("whole", 1), ("sharded", 8)])
def test_teachers_are_whole_on_each_device_and_the_state_is_split(weights, parts):
    sharded = trainer(devices=8, fsdp="auto", weights=weights)
    name = "backbone/layers/mlp/up_proj/kernel"
    teacher = flatten_dict(sharded.abstract_constants["tts"], sep="/")[name]
    size = 4 * teacher.size
    assert device_bytes(teacher) == size // parts
    assert device_bytes(sharded.abstract_state.trainable[name]) == size // 8


@pytest.mark.slow
def test_bf16_on_many_devices_gives_the_losses_of_one():
    learner = replace(
        LEARNER, objective=toys.objective(TEACHERS, toys.MODEL.clone(dtype="bfloat16"))
    )
    config, devices = Training(10, 1e-3, precision="bfloat16"), jax.devices()
    one, many = (
        jax.device_get(two_steps(Trainer(learner, config, Parallelism("auto"), 0, devices[:n]))[1])
        for n in (1, 8)
    )
    for ours, expected in zip(many, one, strict=True):
        for name in ("loss", "gradient_norm"):
            assert ours[name] == pytest.approx(expected[name], rel=0.01)


def test_float32_means_no_tf32():
    def rounded_products(precision):
        traced = Trainer(LEARNER, Training(10, precision=precision)).trace(BATCHES[0])
        lines = traced.lower().as_text().splitlines()
        return sum("dot_general" in line and "HIGHEST" not in line for line in lines)

    assert rounded_products("float32") == 0 < rounded_products("auto")


def test_frozen_parameters_keep_their_bits_and_all_others_move():
    state, _ = two_steps(trainer())
    moved = jax.tree.map(lambda new, old: bool(np.any(new != old)), state.params, PARAMS)
    for part, flags in moved.items():
        assert set(jax.tree.leaves(flags)) == {not LEARNER.frozen(part)}


def test_the_step_compiles_once_and_donates_its_state(compilations):
    first = trainer().init_state()
    second, _ = trainer().step(first, BATCHES[0])
    compilations.clear()
    trainer().step(second, BATCHES[1])
    assert not compilations
    assert all(leaf.is_deleted() for leaf in first.trainable.values())


def test_a_non_finite_step_is_skipped_and_counted():
    state, _ = two_steps(trainer())
    before = jax.tree.map(np.array, state)
    rows = BATCHES[0]["asr"]
    state, _ = trainer().step(
        state, BATCHES[0] | {"asr": rows._replace(acoustic=rows.acoustic * np.nan)}
    )
    chex.assert_trees_all_equal((state.params, state.optimizer), (before.params, before.optimizer))
    assert (state.step, state.skipped, state.skipped_in_a_row) == (3, 1, 1)
    state, _ = trainer().step(state, BATCHES[0])
    assert (state.step, state.skipped, state.skipped_in_a_row) == (4, 1, 0)


def test_a_mesh_or_batch_that_does_not_divide_is_refused():
    with pytest.raises(UserError, match="does not divide 8 device"):
        trainer(devices=8, fsdp=3)
    with pytest.raises(UserError, match="use a multiple of 3"):
        trainer(accumulation=3).step(None, BATCHES[0])


def test_a_weight_for_no_term_is_refused():
    mistyped = Trainer(replace(LEARNER, loss_weights={"stop": 2.0}), Training(10))
    with pytest.raises(UserError, match="names 'stop'; the terms are asr_ce"):
        mistyped.step(mistyped.init_state(), BATCHES[0])
