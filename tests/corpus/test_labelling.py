"""`prepare` and `label` as users run them: killed, resumed, on several cores and hosts."""

import inspect
import json
import re
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile

from tests.conftest import ROOT
from unistream_jax.cli.corpus import LabelData
from unistream_jax.cli.main import main
from unistream_jax.corpus import prepare as preparing
from unistream_jax.corpus.catalogue import catalogue
from unistream_jax.corpus.label import Labelling, label
from unistream_jax.corpus.labeller import Filters
from unistream_jax.corpus.readers.split_names import Validation
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.data.shards import DataSet
from unistream_jax.data.utterance import Utterance
from unistream_jax.recipes.corpus_stages import AlignerStage
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.speech.ctc_aligner import CtcAlignerConfig
from unistream_jax.train.config import Training

HUMS = list(hum_corpus(60, 0))
# Kills itself as it writes the record numbered by the first argument.
DYING = """
import itertools, os, sys
from unistream_jax.cli.main import main
from unistream_jax.data.shard_writer import PartWriter
from unistream_jax.corpus import prepare
prepare.PART_ITEMS, count, add = 16, itertools.count(), PartWriter.add
def dying(*arguments, **columns):
    if next(count) == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
    add(*arguments, **columns)
PartWriter.add = dying
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hums")
    manifest, ctm = [], []
    for hum in HUMS:
        soundfile.write(folder / f"{hum.id}.wav", hum.audio, 24000)
        line = {"id": hum.id, "audio": f"{hum.id}.wav", "text": hum.text, "speaker": hum.speaker}
        manifest.append(json.dumps(line))
        ctm += [f"{hum.id} 1 {w.start} {w.end - w.start} {w.text}" for w in hum.words]
    (folder / "m.jsonl").write_text("\n".join(manifest))
    (folder / "true.ctm").write_text("\n".join(ctm))
    return folder


def records(folder):
    data = DataSet(folder)
    return data.fingerprint, [
        (name, label, split.read("audio", index))
        for name, split in data.splits.items()
        for index, label in enumerate(split.labels)
    ]


def test_a_killed_run_and_any_number_of_jobs_give_the_same_records(
    corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(preparing, "PART_ITEMS", 16)
    for command in (
        ["prepare", f"{corpus}/m.jsonl", "--format", "jsonl", "--no-align"],
        ["label", f"{tmp_path}/prepare-1", "--times", f"{corpus}/true.ctm"],
    ):
        one, four, killed = (tmp_path / f"{command[0]}-{name}" for name in (1, 4, "killed"))
        assert main([*command, "--out", str(one), "--jobs", "1"]) == 0
        assert main([*command, "--out", str(four), "--jobs", "4"]) == 0
        dying = subprocess.run([sys.executable, "-c", DYING, "37", *command, "--out", killed])
        assert dying.returncode == -signal.SIGKILL
        assert main(["label", str(killed), "--out", str(tmp_path / "x")]) == 1
        assert main([*command, "--out", str(killed)]) == 0
        said = capsys.readouterr().err
        assert "was not written to its end" in said and "resuming, with 2 of" in said
        assert records(one) == records(four) == records(killed) and len(records(one)[1]) == 60
        assert {p.name for p in one.iterdir()} == {p.name for p in killed.iterdir()}


def test_two_hosts_give_the_records_of_one(corpus, tmp_path):
    (tmp_path / "e.py").write_text(
        (ROOT / "experiments/corpus.py").read_text()
        + "\nfrom unistream_jax.corpus import prepare\nprepare.PART_ITEMS = 16\n"
    )
    sources, times = [f"{corpus}/m.jsonl"], [f"{corpus}/true.ctm"]
    settings = (
        f"prepare.sources={json.dumps(sources)}",
        f"corpus.settings.times={json.dumps(times)}",
    )
    command = [sys.executable, ROOT / "launch/run.py", tmp_path / "e.py", *settings, "--hosts", "2"]
    subprocess.run([*command, "--workdir", tmp_path / "two"], check=True)
    raw = preparing.prepare(corpus / "m.jsonl", "jsonl", tmp_path / "raw", aligner=None)
    one = label(raw, tmp_path / "one", Labelling(times=tuple(times)))
    assert records(one.folder)[1] == records(tmp_path / "two/corpus/data")[1]


def test_voting_filters_and_the_report(tmp_path, capsys):
    cases = {  # The given text, two hypotheses, and the seconds of audio.
        "fixed": ("Pay $5, Bob<b>.", "pay five dollars rob", "Pay five dollars, Rob!", 2),
        "disputed": ("a b", "c d", "e f", 2),
        "short": ("no", "no", "no", 0.1),
        "slow": ("no", "no", "no", 9),
        "backwards": ("one two", "one two", "one two", 0.5),
        "test": ("Pay $5", "x", "y", 8),
    }
    texts = {name: [] for name in ("m.jsonl", "a.txt", "b.jsonl", "t.ctm")}
    for name, (text, first, second, seconds) in cases.items():
        soundfile.write(tmp_path / f"{name}.wav", np.full(int(8000 * seconds), seconds / 10), 8000)
        line = {"audio": f"{name}.wav", "text": text, "speaker": "x"}
        texts["m.jsonl"].insert(
            0, json.dumps(line | {"split": "test" if name == "test" else "train"})
        )
        texts["a.txt"].append(f"{name} {first}")
        texts["b.jsonl"].append(json.dumps({"id": name, "text": second}))
        texts["t.ctm"] += [f"{name} 1 {n / 2} 0.4 {word}" for n, word in enumerate(first.split())]
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    preparing.prepare(tmp_path / "m.jsonl", "jsonl", tmp_path / "raw", aligner=None)
    command = "label {0}/raw --out {0}/out --hypotheses {0}/a.txt {0}/b.jsonl --times {0}/t.ctm"
    assert main(command.format(tmp_path).split()) == 0
    data = DataSet(tmp_path / "out")
    assert [x.text for x in data["train"].labels] == ["Pay five dollars, Rob."]
    assert data["train"].audio(0)[9000] == pytest.approx(0.2, abs=1e-3)
    assert data["test"].labels[0].text == "Pay $5"
    assert (tmp_path / "out/skipped.txt").read_text().splitlines() == [
        "backwards.wav: its timestamps pass the end of its audio",
        "slow.wav: a block has over 32 frames",
        "short.wav: shorter than 0.3 s",
        "disputed.wav: over 10% of its words are disputed",
    ]
    assert "train: 1 utterances, 0.003 h: a block has over 32 frames" in capsys.readouterr().out
    assert (tmp_path / "out/report.html").read_text().count("<img") == 2
    again = label(data, tmp_path / "again", Labelling(times=("stored",)))
    assert records(again.folder)[1] == records(data.folder)[1]


def test_the_own_aligner_learns_where_the_words_are(corpus, tmp_path):
    raw = preparing.prepare(corpus / "m.jsonl", "jsonl", tmp_path / "raw", 0, None)
    stage = AlignerStage(
        model=CtcAlignerConfig(32, 2), rows=8, row_tokens=80, training=Training(150, 1e-2)
    )
    aligner = str(
        run_experiment(Experiment((stage,), str(raw.folder)), tmp_path / "w").output("aligner")
    )
    true = label(raw, tmp_path / "true", Labelling(times=(f"{corpus}/true.ctm",)))
    fitted = label(raw, tmp_path / "own", Labelling(times=(aligner,), reference=str(true.folder)))
    found, known = ([w for x in d["train"].labels for w in x.words] for d in (fitted, true))
    # A hum has no letters, so its spelling may come anywhere in it, or in the gap after it.
    middles = ((word.start + word.end) / 2 for word in found)
    inside = [w.start < middle < w.end + 0.1 for middle, w in zip(middles, known, strict=True)]
    assert np.mean(inside) > 0.9


def test_listing_a_corpus_takes_flat_memory(tmp_path):
    def peak(count):
        items = (Utterance(str(n), tmp_path / str(n % 7), str(n), span=None) for n in range(count))
        tracemalloc.start()
        assert sum(1 for _ in catalogue(items, Validation(0.1))) == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3000) < peak(300) + 50_000


def test_help_states_the_filters_defaults():
    source = " ".join(inspect.getsource(LabelData).split())
    for name, default in vars(Filters()).items():
        if default is not None:
            assert re.search(rf'{name}: [^"]+"""[^"]+by default, {default}\."""', source)
