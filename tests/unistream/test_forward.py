"""What each of Uni-Stream's objectives shows to a custom loss."""

from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from tests.toys import SPECTRAL, random_weights
from tests.unistream import toys
from unistream_jax.layers.execution import Execution
from unistream_jax.layers.norm import RMSNorm
from unistream_jax.losses.mean_flow import FlowTimes
from unistream_jax.losses.tokens import asr_cross_entropy
from unistream_jax.unistream.model import Sampling, UniStream
from unistream_jax.unistream.objective import DiffusionTraining, HeadDistillation
from unistream_jax.unistream.student import MeanFlowHead, MeanFlowHeadConfig
from unistream_jax.unistream.tokenizer_objective import (
    LabelledMels,
    SpectralObjective,
    TokenizerBatch,
)

KEY = jax.random.key(0)
PARAMS, TEACHER = (random_weights(toys.MODEL.init_params, seed) for seed in (0, 1))
BATCH = toys.batch([[0, 1], [2]])


def recorded(objective, params, constants, batch):
    """Returns the terms and the pass without its modules, which cannot leave a `jit`."""

    def run(params, constants, batch):
        terms, forward = objective.forward(params, constants, batch, KEY, record=True)
        passes = {"student": forward, **forward.teachers}
        return terms, {name: (x.outputs, x.hidden_states) for name, x in passes.items()}

    return jax.jit(run)(params, constants, batch)


def normed(params, states):
    norm = RMSNorm(toys.NETWORK.backbone.norm_eps)
    return norm.apply({"params": params["backbone"]["norm"]}, states)


@pytest.mark.parametrize("remat", ["none", "full"])
def test_the_last_layers_output_normed_is_the_final_state(remat):
    model = UniStream(toys.NETWORK, execution=Execution(remat))
    # Without noise, `states` sees the same latents as the training pass.
    objective = toys.objective(["asr", "tts"], model)
    objective = replace(objective, latent_noise=0.0, diffusion=DiffusionTraining(draws=2))
    _, passes = recorded(objective, PARAMS, {"asr": TEACHER, "tts": TEACHER}, BATCH)
    states = jax.jit(objective.states, static_argnums=2)
    for task in BATCH:
        for name, params in (("student", PARAMS), (task, TEACHER)):
            outputs, layers = passes[name]
            expected = states(params, BATCH, task)
            first, last = layers[task]
            np.testing.assert_allclose(normed(params, last), expected, atol=1e-4)
            np.testing.assert_allclose(outputs[f"{task}_states"], expected, atol=1e-4)
            assert np.abs(first - last).mean() > 0.1
        assert passes[task][1].keys() == {task}


def test_the_outputs_are_those_behind_the_terms_which_recording_leaves_alone():
    objective, constants = toys.objective(["tts"]), {"tts": TEACHER}
    with_head = PARAMS | {"head.extra": {"kernel": np.ones(3)}}
    terms, passes = recorded(objective, with_head, constants, BATCH)
    plain = jax.jit(objective.__call__)(PARAMS, constants, BATCH, KEY)
    chex.assert_trees_all_close(terms, plain, rtol=1e-5)
    (outputs, _), (teacher, _), asr = passes["student"], passes["tts"], BATCH["asr"]
    found = asr_cross_entropy(outputs["asr_logits"], asr.targets, asr.target_mask)
    chex.assert_trees_all_close(found, terms["asr_ce"], rtol=1e-5)
    targets = {
        "diffusion": outputs["diffusion_target"],
        "velocity_kd": teacher["diffusion_prediction"],
    }
    for name, target in targets.items():
        errors = np.square(outputs["diffusion_prediction"] - target)[BATCH["tts"].frame_mask]
        assert errors.mean() == pytest.approx(float(terms[name].mean), rel=1e-4)
    assert outputs["stop_logits"].shape == (*BATCH["tts"].targets.shape, 2)


def test_a_loss_on_the_first_layer_reaches_that_layer_alone():
    def loss(params):
        _, forward = toys.objective().forward(params, {}, {"asr": BATCH["asr"]}, KEY, record=True)
        return (forward.hidden_states["asr"][0] ** 2).mean()

    gradient = jax.jit(jax.grad(loss))(PARAMS)["backbone"]["layers"]["o_proj"]["kernel"]
    assert gradient.any(axis=(1, 2)).tolist() == [True, False]


def test_the_student_shows_its_layers_and_its_teachers_pass():
    head = replace(toys.NETWORK.head, layers=2)
    params = {"mean_flow_head": random_weights(MeanFlowHeadConfig(head, 32).init_params)}
    weights = Sampling().branch_weights
    times = FlowTimes(instant_share=1)  # The target is then the guided velocity itself.
    objective = HeadDistillation(toys.MODEL, MeanFlowHead(head), 12, weights, times, draws=3)
    batch = jax.tree.map(lambda x: np.stack([x] * 3, axis=1), BATCH["tts"])
    terms, passes = recorded(objective, params, TEACHER, batch)
    (outputs, layers), (teacher, teacher_layers) = passes["student"], passes["tts"]
    errors = np.square(outputs["velocity"] - teacher["velocity"]).mean(axis=-1)
    errors = (errors / np.sqrt(errors + 1e-3))[BATCH["tts"].frame_mask]
    assert errors.mean() == pytest.approx(float(terms["mean_flow"].mean), rel=1e-4)
    assert [x.shape for x in layers["mean_flow_head"]] == [(2, 24 * 3, head.width)] * 2
    last = normed(TEACHER, teacher_layers["tts"][-1])
    np.testing.assert_allclose(last, teacher["tts_states"], atol=1e-4)


def test_the_spectral_tokenizer_shows_each_block_and_starts_each_further_pass_anew():
    objective = SpectralObjective(SPECTRAL.module(), classes=5)
    params = random_weights(objective.init)
    log_mel = np.random.default_rng(0).random((2, *LabelledMels.empty(1, 4).log_mel.shape[1:]), "f")
    batch = TokenizerBatch(log_mel, np.arange(2), LabelledMels.empty(3, 4))

    @jax.jit
    def run(params):
        terms, forward = objective.forward(params, {}, batch, KEY, record=True)
        again = [forward.model.acoustic_mean(log_mel) for _ in range(2)]
        return terms, forward.outputs, forward.hidden_states, again

    terms, outputs, layers, again = run(params)
    assert jax.tree.map(np.shape, layers) == {
        "encoder": [(2, 4, 16)],
        "decoder": [(2, 4, 16)],
        "semantic": [(3, 20, 8), (3, 4, 16)],
    }
    error = np.abs(outputs["log_mel"] - log_mel).mean()
    assert error == pytest.approx(float(terms["mel"].mean), rel=1e-4)
    chex.assert_trees_all_close(outputs["acoustic"], *again, atol=1e-5)
