import math
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.cyclecodec import toys
from tests.toys import random_weights
from unistream_jax.cyclecodec.batches import SpeakerCrops
from unistream_jax.cyclecodec.model import CycleCodec
from unistream_jax.cyclecodec.objective import CodecObjective
from unistream_jax.cyclecodec.paper import CYCLE_WEIGHTS
from unistream_jax.cyclecodec.presets import PRESETS
from unistream_jax.errors import UserError
from unistream_jax.layers.discriminators import MelDiscriminator, WaveformDiscriminators
from unistream_jax.losses.adversarial import GanLosses
from unistream_jax.train.config import Parallelism, gan_training
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.model_folder import ModelFolder

RNG = np.random.default_rng(0)
OBJECTIVE = CodecObjective(CycleCodec(toys.MEL), GanLosses(MelDiscriminator(width=8)), cycle=True)
PARAMS = random_weights(OBJECTIVE.init) | toys.folder(toys.MEL).params
BATCH = SpeakerCrops(*RNG.uniform(0.1, 3, (2, 8, 16, 80)).astype("f"), np.arange(8) // 2)


@pytest.mark.parametrize("config", [toys.MEL, toys.WAVEFORM], ids=["mel", "waveform"])
@pytest.mark.slow
def test_each_cycle_loss_alone_moves_the_decoder(config):
    objective, params = replace(OBJECTIVE, codec=CycleCodec(config)), toys.folder(config).params
    speech = RNG.uniform(0.01, 0.1 + 3 * config.on_mel, (2, 4, 8, config.frame_values)).astype("f")
    batch = SpeakerCrops(*speech, np.arange(4) // 2)

    def losses(decoder):
        changed = {"cyclecodec": params["cyclecodec"] | {"decoder": decoder}}
        source = objective.generate(changed, batch)
        terms = objective.cycle_terms(changed, batch, source, jax.random.key(0))
        return jax.numpy.stack([terms[name].mean for name in CYCLE_WEIGHTS])

    gradients = jax.jit(jax.jacrev(losses))(params["cyclecodec"]["decoder"])
    for name in ("stem", "speaker", "head"):
        assert (np.abs(gradients[name]["kernel"]).reshape(3, -1).max(axis=1) > 1e-6).all()


def two_steps(devices, fsdp):
    learner, training = OBJECTIVE.learner(PARAMS), replace(gan_training(9), weight_decay=0.1)
    trainer = Trainer(learner, training, Parallelism(fsdp), devices=jax.devices()[:devices])
    state, first = trainer.step(trainer.init_state(), BATCH)
    state, second = trainer.step(state, BATCH)
    return trainer, state, [first, second]


@pytest.mark.cpu
@pytest.mark.slow
def test_stage_two_changes_only_decoder_and_discriminators_and_sharding_changes_nothing():
    trainer, state, logged = two_steps(devices=1, fsdp=1)
    before = flatten_dict(PARAMS, sep="/")
    for name, value in flatten_dict(state.params, sep="/").items():
        trained = name.startswith(("cyclecodec/decoder", "discriminators"))
        assert (np.asarray(value).tobytes() != before[name].tobytes()) == trained, name

    # Each device holds one speaker, so every swap crosses devices.
    chex.assert_trees_all_close(*jax.device_get((two_steps(4, 2)[2], logged)), rtol=2e-3, atol=1e-5)

    good = jax.device_get(state)
    state, _ = trainer.step(state, BATCH._replace(speech=BATCH.speech * np.nan))
    assert state.skipped == 1
    chex.assert_trees_all_equal(jax.device_get(state[1:4]), good[1:4])


def test_a_stage_that_couples_rows_refuses_to_split_them():
    learner = OBJECTIVE.learner(PARAMS)
    with pytest.raises(UserError, match="neither accumulation nor pmap"):
        Trainer(learner, replace(gan_training(9), accumulation=2))
    with pytest.raises(UserError, match="neither accumulation nor pmap"):
        Trainer(learner, gan_training(9), Parallelism(pmap=True))
    with pytest.raises(UserError, match="needs a `Gan` as its objective"):
        Trainer(replace(learner, objective=OBJECTIVE.__call__), gan_training(9))


@pytest.mark.parametrize("config", [toys.MEL, toys.WAVEFORM], ids=["mel", "waveform"])
def test_neither_padding_nor_other_rows_change_a_result(config):
    @jax.jit
    def run(speech):
        codec = CycleCodec(config).with_params(toys.folder(config).params["cyclecodec"])
        analysis = codec.analyse(speech)
        speaker, quantized = codec.speaker(analysis), codec.quantizer(analysis.content)
        speech = codec.decode(quantized.vectors, speaker, analysis.mask)
        return quantized.codes[0, :11], speaker[0], speech[0, :11]

    batch = RNG.uniform(0.01, 0.3, (2, 30, config.frame_values)).astype("f")
    batch[0, 11:] = 0
    chex.assert_trees_all_close(run(batch), run(batch[:1, :11]), atol=1e-4)


def test_the_papers_networks_have_ticodecs_sizes():
    shapes = ModelFolder(
        {"cyclecodec": PRESETS["paper"], "discriminators": WaveformDiscriminators()}
    ).shapes()

    def millions(prefix):
        return round(sum(math.prod(x) for n, x in shapes.items() if n.startswith(prefix)) / 1e6, 1)

    # TiCodec's encoder has 47.3M with its global branch, whose 0.08M the aggregator replaces.
    assert (millions("cyclecodec/encoder"), millions("cyclecodec/decoder")) == (47.2, 15.4)
    assert (millions("discriminators/period"), millions("discriminators/scale")) == (41.1, 29.6)
