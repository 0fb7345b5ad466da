"""What each of FlashTTS's objectives, and the aligner's, shows to a custom loss."""

from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from tests.toys import random_weights
from unistream_jax import flashtts
from unistream_jax.data.ctc_batches import CtcBatch
from unistream_jax.flashtts import paper
from unistream_jax.flashtts.batches import Sentence, pack_tracks
from unistream_jax.flashtts.model import MtpHeads, TrackModel
from unistream_jax.flashtts.semantic_tokenizer import SemanticTokenizer
from unistream_jax.flashtts.token_to_mel import TokenToMel
from unistream_jax.losses import mean_flow
from unistream_jax.speech.ctc_aligner import CtcAlignerConfig, CtcAlignerObjective

TOKENIZER, BACKBONE, DECODER = flashtts.PRESETS["toy"]
LAYOUT = flashtts.TrackLayout(codes=9, speaker_features=2)
MODEL = TrackModel(flashtts.TrackModelConfig(BACKBONE, LAYOUT, vocabulary=30))
SENTENCE = Sentence(np.arange(6), [20, 21], 1, np.ones(2))
ROWS = jax.tree.map(lambda x: x[None], pack_tracks([SENTENCE], LAYOUT, 9))
MELS = CtcBatch.empty(2, 6)._replace(log_mel=np.random.default_rng(0).random((2, 18, 80), "f"))


def shown(objective, params, constants, batch, extra=lambda forward: None):
    """Returns the recorded pass's arrays, and checks that recording changes no term."""

    def run(params, constants):
        key = jax.random.key(0)
        terms, forward = objective.forward(params, constants, batch, key, record=True)
        teachers = {name: (x.outputs, x.hidden_states) for name, x in forward.teachers.items()}
        found = forward.outputs, forward.hidden_states, teachers, extra(forward)
        return terms, objective(params, constants, batch, key), found

    terms, plain, found = jax.jit(run)(params, constants)
    chex.assert_trees_all_close(terms, plain, rtol=1e-5)
    return terms, *found


def test_the_tokenizer_shows_its_codes_and_every_block():
    objective = flashtts.SemanticObjective(SemanticTokenizer(replace(TOKENIZER, blocks=2)))
    params = random_weights(objective.init)
    _, outputs, states, _, again = shown(objective, params, {}, MELS, lambda x: x.model(MELS[0]))
    chex.assert_trees_all_close(again, (outputs["codes"], outputs["speaker"]), atol=1e-5)
    found = [outputs[name] for name in ("latents", "ctc_logits", "mel")]
    chex.assert_shape(found, [(2, 6, 4), (2, 6, 256), (2, 6, 240)])
    chex.assert_shape(states["encoder"], [(2, 6, 32)] * 2)


def test_the_aligner_shows_its_logits_and_every_block():
    config = CtcAlignerConfig(width=8, blocks=2)
    params = {"speller": random_weights(config.init_params)}
    _, outputs, states, _, _ = shown(CtcAlignerObjective(config, np.float32), params, {}, MELS)
    found = [outputs["ctc_logits"], *states["aligner"]]
    chex.assert_shape(found, [(2, 6, 256), (2, 6, 8), (2, 6, 8)])


def test_the_language_model_shows_every_layer_and_is_the_teacher_of_the_mtp_heads():
    def logits_of_last_layer(forward):
        last = forward.hidden_states["language_model"][-1]
        return forward.model.speech_logits(forward.model.backbone.norm(last))

    objective = flashtts.TrackObjective(MODEL)
    params = random_weights(objective.init)
    _, outputs, states, _, logits = shown(objective, params, {}, ROWS, logits_of_last_layer)
    chex.assert_shape(states["language_model"], [(1, 9, 64)] * 2)
    np.testing.assert_allclose(logits, outputs["speech_logits"], atol=1e-5)

    config = flashtts.MtpHeadsConfig(3, 64, 8)
    heads = {"draft_heads": random_weights(config.init_params)}
    objective = flashtts.MtpObjective(MODEL, MtpHeads(config))
    _, mtp_outputs, mtp_states, teachers, _ = shown(objective, heads, params["flashtts"], ROWS)
    chex.assert_trees_all_close(teachers, {"backbone": (outputs, states)}, atol=1e-4)
    chex.assert_shape(mtp_outputs["mtp_logits"], [(1, 9, 10)] * 3)
    chex.assert_shape(mtp_states["mtp_heads"], [(1, 9, 64)] * 3)


@pytest.mark.parametrize("frames_per_position", [1, 3])
def test_a_flow_student_shows_its_teacher_and_states_that_line_up_with_tokens(frames_per_position):
    config = replace(DECODER, codes=9, speaker_features=2, frames_per_position=frames_per_position)
    teacher, student = TokenToMel(config), TokenToMel(replace(config, distilled=True))
    weights = random_weights(config.init_params)
    batch = flashtts.TokenCrops.empty([0, 1], 12, 2)
    batch = batch._replace(present=~batch.present, speaker=batch.speaker + 1)

    def further_passes(forward):
        z, r, t, given = (forward.outputs[name] for name in ("z", "r", "t", "conditions"))
        guided = teacher.velocity(weights, z, t, t, given, guided=True)
        changed = given._replace(tokens=given.tokens + (np.arange(12) < 6))
        first_layer = student.predict(weights, z, r, t, changed).states[0]
        return forward.model(z, r, t, given), guided, first_layer

    objective = flashtts.FlowObjective(student, mean_flow.FlowTimes(), teacher)
    found = shown(objective, {"token_to_mel": weights}, weights, batch, further_passes)
    _, outputs, states, teachers, (velocity, guided, changed) = found
    np.testing.assert_allclose(outputs["velocity"], velocity, atol=1e-4)
    np.testing.assert_allclose(teachers["teacher"][0]["velocity"], guided, atol=1e-4)
    half = 18 // frames_per_position
    layers = [*states["token_to_mel"], *teachers["teacher"][1]["token_to_mel"]]
    chex.assert_shape(layers, [(2, 2 * half, 48)] * 4)
    # The first layer does not look back, so the first block's tokens reach that block alone.
    difference = np.abs(changed - layers[0]).max(axis=(0, 2))
    assert difference[:half].min() > 0.01 and difference[half:].max() < 1e-4


def test_the_largest_preset_is_the_papers():
    assert flashtts.PRESETS["0.5b"] == (paper.TOKENIZER, paper.BACKBONE, paper.TOKEN_TO_MEL)
