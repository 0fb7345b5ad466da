import json

import numpy as np
import pytest
import soundfile

from unistream_jax.cli.main import main
from unistream_jax.data.shards import DataSet
from unistream_jax.recipes.corpus.prepare import prepare


def manifest(folder, *lines):
    soundfile.write(folder / "good.wav", np.full((8000, 2), 0.25), 8000)
    (folder / "junk.wav").write_text("junk")
    words = [{"word": "one", "start": 0.1, "end": 0.9}]
    base = {"audio": "good.wav", "text": "one", "speaker": "ann", "words": words}
    (folder / "m.jsonl").write_text("".join(json.dumps(base | line) + "\n" for line in lines))
    return [
        "prepare",
        str(folder / "m.jsonl"),
        "--format",
        "jsonl",
        "--out",
        str(folder / "data"),
        "--validation-share=0",
    ]


def test_prepare_finishes_past_bad_items_and_lists_them(tmp_path, capsys):
    milliseconds = [{"word": "one", "start": 100, "end": 900}]
    bad = [{"audio": "junk.wav"}, {"audio": "lost.wav"}, {"speaker": None}, {}]
    bad += [{"id": "ms", "words": milliseconds}, {"id": "up", "split": "../up"}]
    assert main(manifest(tmp_path, {}, *bad, {"id": "last", "split": "Test"})) == 1
    listed = (tmp_path / "data/skipped.txt").read_text().splitlines()
    causes = ["junk.wav: cannot", "lost.wav: no such", ":4: speaker", "once", "900 s", "split's"]
    assert all(cause in line for cause, line in zip(causes, listed, strict=True))
    assert "without 6 bad item(s)" in capsys.readouterr().err.splitlines()[-1]
    data = DataSet(tmp_path / "data")
    assert [label.id for label in data["test"].labels] == ["last"]
    assert (data["train"].labels[0].text, data["train"].labels[0].seconds) == ("one", 1)
    np.testing.assert_allclose(data["train"].audio(0)[2000:-2000], 0.25, atol=1e-3)


def test_prepare_neither_overwrites_nor_leaves_half_a_data_set(tmp_path, capsys):
    assert main(manifest(tmp_path, {"audio": "junk.wav"})) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"good.wav", "junk.wav", "m.jsonl"}
    assert main(manifest(tmp_path, {})) == 0
    assert main(manifest(tmp_path, {"id": "other"})) == 1
    assert "already exists" in capsys.readouterr().err
    assert DataSet(tmp_path / "data")["train"].labels[0].id == "good.wav"


def test_real_speech_gets_ordered_word_times(real_speech, tmp_path):
    pytest.importorskip("transformers")
    source = real_speech / "LibriSpeech/test-clean/1089"
    data = prepare(source, "librispeech", tmp_path / "data")
    assert not (data.folder / "skipped.txt").exists() and list(data.splits) == ["test-clean"]
    for label in data["test-clean"].labels:
        times = [time for word in label.words for time in (word.start, word.end)]
        assert times == sorted(times) and times[0] < 1 and 0 <= label.seconds - times[-1] < 1
