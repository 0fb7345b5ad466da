"""A user's head and loss on a codec stage, from the public names alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import unistream_jax as us
from unistream_jax import cyclecodec
from unistream_jax.corpus.synthetic import hum_words

STAGE = cyclecodec.CodecStage(
    name="codec",
    model=cyclecodec.CodecConfig(
        cyclecodec.MelNetworks("mel", 16, 2, 8, 1, phase_rounds=1),
        codes=16,
        code_width=4,
        aggregator=cyclecodec.AggregatorConfig(us.TransformerConfig(1, 8, 1, 1, 8), 2, 6, pool=8),
        crop_frames=48,
    ),
    discriminators=cyclecodec.MelDiscriminator(width=4),
    rows=8,
    training=us.gan_training(150, 1e-2),
)


@us.register_part("test_activity_head")
class ActivityHead(us.Head):
    @nn.compact
    def __call__(self, states):
        return nn.Dense(1)(states)[..., 0]


def activity(objective, params, batch, forward):
    """Teaches the head which frames are loud."""
    shapes = jax.tree.map(jnp.shape, (forward.outputs, forward.hidden_states))
    assert shapes == (
        {"content": (8, 48, 4), "codes": (8, 48), "speaker": (8, 6), "fake": (8, 48, 80)},
        {"encoder": [(8, 48, 16)] * 2, "decoder": [(8, 48, 8)]},
    )
    assert forward.model.analyse(forward.outputs["fake"]).content.shape == (8, 48, 4)
    logits = forward.heads["activity"](forward.hidden_states["encoder"][-1])
    losses = optax.sigmoid_binary_cross_entropy(logits, batch.speech.max(axis=-1) > 2.5)
    return us.masked_term(losses, batch.speech.any(axis=-1))


@pytest.mark.slow
def test_a_head_trains_with_the_codec_and_is_exported_and_read(tmp_path):
    stage = us.with_terms(STAGE, heads={"activity": ActivityHead(16)}, activity=activity)
    stages = us.HumCorpusStage(utterances=12), stage, cyclecodec.ExportStage(model="codec")
    us.run_experiment(us.Experiment(stages), tmp_path)

    codec = cyclecodec.load(tmp_path / "export/cyclecodec")
    hum = hum_words("x", ["re", "fa", "do"], "low", np.random.default_rng(5))
    states = codec.hidden_states((hum.audio, 24000))
    assert [x.shape for x in states] == [(1, len(codec.encode((hum.audio, 24000)).codes), 16)] * 2
    active = np.asarray(codec.heads["activity"](states[-1]))[0] > 0
    seconds = (np.arange(len(active)) + 0.5) / 75
    wanted = np.any([(word.start < seconds) & (seconds < word.end) for word in hum.words], axis=0)
    assert active[wanted].mean() > 0.9 and active[~wanted].mean() < 0.3
