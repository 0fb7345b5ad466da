"""A user's corpus format, added from outside the package."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import unistream_jax as us
from unistream_jax.corpus.prepare import prepare
from unistream_jax.corpus.synthetic import hum_corpus

HUMS = list(hum_corpus(12, 0))
READER = """
import unistream_jax as us

@us.register_reader("prompts")
def read_prompts(folder):
    for line in (folder / "prompts.list").read_text().splitlines():
        name, speaker, text = line.split("::")
        yield us.Utterance(name, folder / f"{name}.wav", speaker, text)
"""
EXPERIMENT = """
def experiment():
    corpus = us.PrepareStage(name="corpus", sources=({folder!r},), format="prompts")
    model, training = us.CtcAlignerConfig(8, 1), us.Training(2, 1e-3)
    aligner = us.AlignerStage(model=model, rows=8, row_tokens=80, training=training)
    return us.Experiment((corpus, aligner))
"""


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "hums").mkdir()
    for hum in HUMS:
        soundfile.write(folder / f"{hum.id}.wav", hum.audio, 24000)
    (folder / "prompts.list").write_text("\n".join(f"{x.id}::{x.speaker}::{x.text}" for x in HUMS))
    return folder


def unistream(*arguments, **variables):
    command = [sys.executable, "-m", "unistream_jax", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def stored(folder):
    labels = (x for split in us.DataSet(folder).splits.values() for x in split.labels)
    return sorted((x.id, x.speaker, x.text, x.samples) for x in labels)


EXPECTED = [(x.id, x.speaker, x.text, len(x.audio)) for x in HUMS]


@pytest.mark.parametrize("installed", [False, True])
def test_prepare_finds_a_plugins_format(corpus, tmp_path, installed):
    (tmp_path / "my_corpus.py").write_text(READER)
    command = "prepare", corpus, "--format", "Prompts", "--no-align", "--out", tmp_path / "data"
    variables = {"PYTHONPATH": str(tmp_path)}
    if installed:
        (package := tmp_path / "my_corpus-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: my_corpus\nVersion: 1\n")
        (package / "entry_points.txt").write_text("[unistream_jax.plugins]\nmine = my_corpus\n")
    else:
        refused = unistream(*command, **variables)
        assert refused.returncode == 1 and "UNISTREAM_PLUGINS" in refused.stderr
        variables["UNISTREAM_PLUGINS"] = "my_corpus"
    done = unistream(*command, **variables)
    assert done.returncode == 0, done.stderr
    assert stored(tmp_path / "data") == EXPECTED
    assert [*us.DataSet(tmp_path / "data").training_splits] == ["train", "validation"]


def test_an_experiment_file_defines_a_format_and_trains_on_it(corpus, tmp_path):
    (tmp_path / "e.py").write_text(READER + EXPERIMENT.format(folder=str(corpus)))
    done = unistream("train", tmp_path / "e.py", "--workdir", tmp_path / "work")
    assert done.returncode == 0, done.stderr
    assert stored(tmp_path / "work/corpus/data") == EXPECTED
    lines = map(json.loads, (tmp_path / "work/aligner/metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]
    assert losses and np.isfinite(losses).all()


def test_a_users_items_are_normalised_and_bad_ones_are_listed(corpus, tmp_path):
    @us.register_reader("loose")
    def read(folder):
        first, second, third = (folder / f"{hum.id}.wav" for hum in HUMS[:3])
        word = us.Word("do", np.float32(0), np.float32(0.25))
        return [
            us.Utterance(7, str(first), " Ann ", words=[word], split="Dev", language="German"),
            us.Utterance("part", second, "", "re", span=np.float32([0, 0.25]).tolist()),
            us.Utterance("silent", third, "bob", words=()),
            us.Utterance("other words", third, "bob", "re mi", (word,)),
            us.Utterance("backwards", third, "bob", span=(2, 1)),
            us.Utterance("missing", folder / "missing.wav", "bob"),
        ]

    data = prepare(corpus, "loose", tmp_path / "data", aligner=None)
    (held_out,), (part, silent) = data["validation"].labels, data["train"].labels
    assert (held_out.id, held_out.speaker, held_out.language) == ("7", "ann", "de")
    assert held_out.words == (us.Word("do", 0, 0.25),)
    assert (part.samples, part.text, silent.words) == (6000, "re", ())
    skipped = (tmp_path / "data/skipped.txt").read_text().splitlines()
    causes = "does not list the words", "cannot run from 2.0 s", "missing.wav"
    assert all(cause in line for cause, line in zip(causes, skipped, strict=True))


@pytest.mark.parametrize("item", [HUMS[0], ("id", "a.wav")])
def test_anything_but_utterances_in_files_is_refused(corpus, tmp_path, item):
    us.register_reader("wrong")(lambda folder: [item])
    with pytest.raises(us.UserError, match="'wrong' must yield `Utterance`s whose audio is a path"):
        prepare(corpus, "wrong", tmp_path / "data", aligner=None)
    assert not (tmp_path / "data").exists()


def test_a_built_in_format_cannot_be_replaced():
    with pytest.raises(us.UserError, match="'jsonl' is reserved"):
        us.register_reader("JSONL")(lambda folder: [])
