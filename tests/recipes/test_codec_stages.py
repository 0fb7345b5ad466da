"""The small codec's recipe at toy size: it must learn to hum in the other voice."""

import json
from dataclasses import replace

import numpy as np

import unistream_jax as us
from tests import codecs
from unistream_jax.corpora.tones import PITCHES, hum_words
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.evaluation.hum_judge import HumJudge
from unistream_jax.models.discriminators import MelDiscriminator
from unistream_jax.recipes.corpus_stages import HumCorpusStage
from unistream_jax.recipes.cyclecodec import small_codec, two_codec_stages
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.train.config import Training


def test_both_stages_learn_to_convert(tmp_path):
    first = replace(
        small_codec()["codec"],
        model=replace(codecs.MEL, codes=16),
        discriminators=MelDiscriminator(width=8),
        rows=8,
        validation_batches=0,
        training=Training(300, 1e-2),
    )
    experiment = two_codec_stages(first, Training(20, 1e-3), "full")
    stages = HumCorpusStage(utterances=30), *experiment.stages
    run_experiment(replace(experiment, stages=stages), tmp_path)

    logged = json.loads((tmp_path / "cycle/metrics.jsonl").read_text().splitlines()[-1])
    assert logged["codes_in_use"] > 0.7 and {"cycle_mel", "discriminators/loss"} < logged.keys()
    config = json.loads((tmp_path / "export/cyclecodec/config.json").read_text())
    assert config["discriminators"] is None

    codec, rng = us.load(tmp_path / "export/cyclecodec"), np.random.default_rng(0)
    source = hum_words("x", ["mi", "do", "fa", "re"], "low", rng)
    buzz = {}
    for speaker in PITCHES:
        voice = hum_words("x", ["re", "mi", "do"], speaker, rng).audio
        converted = codec.convert((source.audio, 24000), (voice, 24000))
        assert HumJudge().transcribe(converted) == source.text
        buzz[speaker] = clip_frames(converted, on_mel=True)[:, 64:76].mean()
    assert buzz["high"] > 2 * buzz["low"]  # Only the high voice reaches 7 to 10 kHz.
