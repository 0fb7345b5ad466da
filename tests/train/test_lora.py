import chex
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from tests.toys import random_weights
from tests.unistream import toys
from unistream_jax.errors import UserError
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.lora import Adaptation, Lora
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.tensor_files import open_tensors, write_tensors

PARAMS = random_weights(toys.MODEL.init_params)
ROWS = [toys.NETWORK.special_tokens.asr_task, toys.NETWORK.special_tokens.eos]


def test_lora_starts_as_its_base_learns_and_merges_to_the_same_model():
    base = Learner(toys.MODEL.init_params, toys.objective(), {"asr_token_errors": 0}, PARAMS)
    adaptation = Adaptation(
        base, Lora(rank=2, scale=3), "backbone/", {"embedding": ROWS}, np.float32
    )
    trainer = Trainer(
        adaptation.learner(), Training(20, 1e-2), Parallelism(fsdp=2), devices=jax.devices()[:2]
    )
    state, batch = trainer.init_state(), {"asr": toys.batch([[0, 1], [2, 3]])["asr"]}
    chex.assert_trees_all_equal(adaptation.merged(jax.device_get(state.params)), PARAMS)
    assert all("lora_" in name for name in state.trainable if name.startswith("backbone"))
    assert "embedding" not in state.trainable | state.frozen

    before = trainer.validate(state, [batch])["loss"]
    for _ in range(20):
        state, _ = trainer.step(state, batch)
    after = trainer.validate(state, [batch])["loss"]
    merged = adaptation.merged(jax.device_get(state.params))
    plain = jax.jit(base.objective.__call__)(merged, {}, batch, trainer._validation_key)
    assert after < 0.8 * before and plain["asr_ce"].mean == pytest.approx(after, rel=1e-4)

    change = flatten_dict(jax.tree.map(np.subtract, merged, PARAMS), sep="/")
    assert np.flatnonzero(change["embedding"].any(axis=1)).tolist() == sorted(ROWS)
    for name in (name for name in change if name.startswith("backbone")):
        if name.endswith("kernel"):
            assert np.linalg.matrix_rank(change[name], tol=1e-5).tolist() == [2, 2]
        else:
            assert not change[name].any()


def test_lora_needs_weights_to_adapt():
    base = Learner(toys.MODEL.init_params, toys.objective())
    with pytest.raises(UserError, match="needs pretrained weights"):
        Adaptation(base, Lora(rank=2), "backbone/", {}, np.float32).learner()


def test_a_teacher_that_is_loras_base_is_held_once(tmp_path):
    write_tensors(tmp_path, flatten_dict(PARAMS, sep="/"))
    start, teacher = (unflatten_dict(open_tensors(tmp_path), sep="/") for _ in range(2))
    base = Learner(toys.MODEL.init_params, toys.objective(["tts"]), {}, start, {"tts": teacher})
    learner = Adaptation(base, Lora(rank=2), "backbone/", {}, np.float32).learner()
    fixed, teachers = Trainer(learner, Training(1), devices=jax.devices()[:1])._constants
    teacher = flatten_dict(teachers["tts"], sep="/")
    assert fixed and all(array is teacher[name] for name, array in fixed.items())
