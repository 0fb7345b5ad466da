"""`experiments/cyclecodec_small.py` at toy size: it must learn to hum in the other voice."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest

import unistream_jax as us
from tests.cyclecodec import toys
from unistream_jax.corpus.synthetic import PITCHES, hum_corpus, hum_words
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.recipes.corpus_stages import store_utterances


@pytest.mark.slow
def test_both_stages_learn_to_convert(unistream, tmp_path):
    store_utterances(hum_corpus(30, 0), tmp_path / "data")
    model = json.dumps(asdict(replace(toys.MEL, codes=32, crop_frames=96)))
    shared = "rows=4", "disguise=none", "new_voices=none", "training.optimizer=adamw"
    changes = [f"{stage}.{change}" for stage in ("codec", "cycle") for change in shared]
    changes += [f"codec.model={model}", 'codec.discriminators={"kind": "mel", "width": 8}']
    changes += ["codec.training.steps=400", "cycle.training.steps=5"]
    folders = "--data", tmp_path / "data", "--workdir", tmp_path
    result = unistream("train", "experiments/cyclecodec_small.py", *folders, *changes)
    assert result.returncode == 0, result.stderr.decode()

    logged = json.loads((tmp_path / "cycle/metrics.jsonl").read_text().splitlines()[-1])
    assert logged["codes_in_use"] > 0.5 and {"cycle_mel", "discriminators/loss"} < logged.keys()
    first = json.loads((tmp_path / "codec/metrics.jsonl").read_text().splitlines()[0])
    assert logged["mel"] < 0.35 * first["mel"]
    config = json.loads((tmp_path / "export/cyclecodec/config.json").read_text())
    assert config["parts"].keys() == {"cyclecodec"}

    codec, rng = us.load(tmp_path / "export/cyclecodec"), np.random.default_rng(0)
    source, buzz = hum_words("x", ["mi", "do", "fa", "re"], "low", rng), {}
    for speaker in PITCHES:
        voice = hum_words("x", ["re", "mi", "do"], speaker, rng).audio
        converted = codec.convert((source.audio, 24000), (voice, 24000))
        buzz[speaker] = clip_frames(converted, on_mel=True)[:, 64:76].mean()
    assert buzz["high"] > 2 * buzz["low"]  # Only the high voice reaches 7 to 10 kHz.
