from pathlib import Path

import unistream_jax as us
from unistream_jax import cyclecodec

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def test_the_codecs_ablations_are_cumulative_and_take_equal_steps():
    found = []
    for suffix in ("", "_no_cycle", "_large_codebook", "_no_contrast"):
        first, second, _ = us.load_experiment(EXPERIMENTS / f"paper/cyclecodec{suffix}.py").stages
        found.append((second.cycle, first.model.codes, second.loss_weights.get("contrast", 1)))
        assert first.training.steps + second.training.steps == 35 * 17_700
    assert found == [(True, 256, 1), (False, 256, 1), (False, 1024, 1), (False, 1024, 0)]


def test_the_default_config_is_the_papers():
    assert cyclecodec.CodecConfig() == cyclecodec.paper.MODEL
