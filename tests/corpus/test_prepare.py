import contextlib
import json
import os
import resource
import signal

import numpy as np
import pytest
import soundfile

from tests.audio import media
from unistream_jax.audio import workers
from unistream_jax.audio.loudness import rms
from unistream_jax.cli.main import main
from unistream_jax.corpus.prepare import prepare
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import TransientError, UserError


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
    bad = [{"audio": "junk.wav"}, {"audio": "lost.wav"}, {"text": 5}, {}]
    bad += [{"id": "ms", "words": milliseconds}, {"id": "up", "split": "../up"}]
    assert main(manifest(tmp_path, {}, *bad, {"id": "last", "split": "Test"})) == 1
    listed = (tmp_path / "data/skipped.txt").read_text().splitlines()
    causes = ["junk.wav: cannot", "lost.wav: no such", ":4: text", "once", "900 s", "split's"]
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


def run(source, *options):
    return main(["prepare", str(source), "--out", f"{source}.data", "--no-align", *options])


def test_a_folder_of_users_files_is_stored_whole_or_skipped_by_name(tmp_path, capsys):
    (folder := tmp_path / "corpus").mkdir()
    for name in ("m4a.m4a", "aac.aac", "webm.webm", "mp4.mp4", "mov.mov", "cut.wav"):
        media.write(folder / name, 3)
    media.write(folder / "vbr.mp3", 3, piped=True)
    os.truncate(folder / "cut.wav", 32_000)
    speech = media.voice(24000, 3)
    soundfile.write(folder / "opposite.wav", np.stack([speech, -speech], 1), 24000)
    soundfile.write(folder / "faint.wav", speech / 1000, 24000, "FLOAT")
    (folder / "vbr.txt").write_text("one")
    assert run(folder, "--validation-share=0") == 1
    printed, logged = capsys.readouterr()
    assert "1 of 8 utterances have transcripts, and 0 have timestamps" in printed
    assert "cut.wav: is truncated" in logged
    assert "prepare: 1/9 utterances\n" in logged and "9/9 utterances\n" in logged
    split = DataSet(f"{folder}.data")["train"]
    for n, label in enumerate(split.labels):
        assert label.seconds == pytest.approx(3, abs=0.06) and rms(split.audio(n)) > 0.02


def test_the_summary_says_when_no_transcript_was_found(tmp_path, capsys):
    (folder := tmp_path / "corpus").mkdir()
    media.write(folder / "a.wav", 1)
    assert run(folder) == 0
    assert "No transcript was found" in capsys.readouterr().out.splitlines()[-1]


def test_the_language_option_is_for_utterances_that_name_none(tmp_path):
    three = {"text": "3", "words": None}
    manifest(tmp_path, three | {"id": "a"}, three | {"id": "b", "language": "en"})
    assert run(tmp_path / "m.jsonl", "--language=de", "--validation-share=0") == 0
    labels = DataSet(tmp_path / "m.jsonl.data")["train"].labels
    assert [(label.language, label.text) for label in labels] == [("de", "drei"), ("en", "three")]


def test_a_copy_of_held_out_audio_is_not_trained_on(tmp_path):
    splits = {"a": "train", "b": "train", "c": "train", "d": "validation", "e": "validation"}
    sounds = {"a.wav": 0, "b.wav": 1, "c.wav": 2, "d.flac": 1, "e.wav": 3, "f.aiff": 3}
    for name, seed in sounds.items():
        noise = np.random.default_rng(seed).integers(-999, 999, 16000, np.int16)
        soundfile.write(tmp_path / name, noise, 16000)
    manifest(tmp_path, *({"audio": x, "split": splits.get(x[0], "test")} for x in sounds))
    assert run(tmp_path / "m.jsonl") == 1
    data = DataSet(tmp_path / "m.jsonl.data")
    kept = {name: [label.id for label in split.labels] for name, split in data.splits.items()}
    assert kept == {"train": ["a.wav", "c.wav"], "validation": ["d.flac"], "test": ["f.aiff"]}
    assert len(data["train"].audio(1)) == 24000
    assert "b.wav: left out of train" in (data.folder / "skipped.txt").read_text()


def test_worker_processes_give_the_same_records_and_skips(tmp_path, monkeypatch):
    manifest(tmp_path, {}, {"audio": "junk.wav"}, {"id": "again"})
    monkeypatch.setattr(workers, "START_SECONDS", 0)
    made = [prepare(tmp_path / "m.jsonl", None, tmp_path / f"{n}", 0, None, jobs=n) for n in (1, 2)]
    assert len({(x.fingerprint, (x.folder / "skipped.txt").read_text()) for x in made}) == 1


def test_a_workers_error_or_death_reaches_its_caller(monkeypatch):
    monkeypatch.setattr(workers, "START_SECONDS", 0)
    with contextlib.closing(workers.DecoderProcesses()) as pool:
        assert pool.call(os.getpgid, 0) != os.getpgid(0)
        with pytest.raises(FileNotFoundError):
            pool.call(os.stat, "lost")
        pool.call(resource.setrlimit, resource.RLIMIT_CORE, (0, 0))
        with pytest.raises(UserError, match="made the decoder crash"):
            pool.call(signal.raise_signal, signal.SIGSEGV)
        with pytest.raises(TransientError, match="status 3"):
            pool.call(os._exit, 3)
