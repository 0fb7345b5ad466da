"""What `prepare` does with a folder that it left unfinished, and with a corpus that has changed."""

import json
import os
import shutil

import numpy as np
import pytest
import soundfile

from unistream_jax.cli.main import main
from unistream_jax.corpus import prepare, sources
from unistream_jax.corpus.sources import source_fingerprint
from unistream_jax.data.shard_writer import PartWriter
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError

FOREIGN = (
    "a.wav",
    "x.index",
    "x.array_record",
    "parts/1-notes.json",
    "more/train.index",
    "train.audio.00009.array_record",
)


def clip(path, seed):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, 2400), 24000)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "PART_ITEMS", 2)
    (folder := tmp_path / "corpus").mkdir()
    for n in range(6):
        clip(folder / f"{n}.wav", n)
    lines = (json.dumps({"audio": f"{n}.wav", "text": "one"}) + "\n" for n in range(6))
    (folder / "m.jsonl").write_text("".join(lines))
    return folder


def run(corpus, out):
    options = "--no-align", "--validation-share=0"
    return main(["prepare", f"{corpus}/m.jsonl", "--out", str(out), *options])


def interrupt(corpus, out, identifier):
    def add(self, split, label, original=PartWriter.add, **columns):
        original(self, split, label, **columns)
        if label.id == identifier:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PartWriter, "add", add)
        assert run(corpus, out) == 130


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("identifier", ["0.wav", "4.wav"])
def test_files_moved_into_an_unfinished_data_set_stay(corpus, tmp_path, identifier):
    interrupt(corpus, out := tmp_path / "data", identifier)
    for name in FOREIGN:
        (corpus / name).parent.mkdir(exist_ok=True)
        (corpus / name).write_text(name)
    theirs = files(corpus)
    shutil.copytree(corpus, out, dirs_exist_ok=True)
    if identifier == "4.wav":
        assert run(out, out) == 0 and len(DataSet(out)["train"]) == 6
    else:
        shutil.rmtree(corpus)
        assert run(corpus, out) == 1
    assert theirs.items() <= files(out).items()


@pytest.mark.parametrize(
    "name", ["skipped.txt", "dataset.json", "train.index", "train.audio.00002.array_record"]
)
def test_a_file_in_the_way_stops_the_run_and_loses_no_work(corpus, tmp_path, capsys, name):
    interrupt(corpus, out := tmp_path / "data", "4.wav")
    (out / name).write_text("mine")
    assert run(corpus, out) == 1 and f"{name}: would be overwritten" in capsys.readouterr().err
    assert (out / name).read_text() == "mine"
    (out / name).unlink()
    assert run(corpus, out) == 0 and "resuming" in capsys.readouterr().err


def replace_keeping_the_time(corpus, _):
    before = (corpus / "0.wav").stat()
    clip(corpus / "0.wav", 99)
    os.utime(corpus / "0.wav", ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_the_manifest(corpus, _):
    (corpus / "m.jsonl").write_text((corpus / "m.jsonl").read_text().replace("one", "two", 1))


@pytest.mark.parametrize(
    "change",
    [
        replace_keeping_the_time,
        edit_the_manifest,
        lambda _, out: next(out.glob("parts/0-*.done")).write_bytes(bytes(50)),
        lambda _, out: (out / "train.audio.00000.array_record").unlink(),
    ],
)
def test_resuming_redoes_the_part_that_is_stale_or_damaged(corpus, tmp_path, capsys, change):
    interrupt(corpus, out := tmp_path / "data", "4.wav")
    change(corpus, out)
    assert run(corpus, out) == 0 and "with 1 of 3 parts done" in capsys.readouterr().err
    assert run(corpus, tmp_path / "fresh") == 0 and files(out) == files(tmp_path / "fresh")


def test_resuming_on_a_smaller_corpus_leaves_no_old_shard(corpus, tmp_path):
    interrupt(corpus, out := tmp_path / "data", "4.wav")
    (corpus / "m.jsonl").write_text((corpus / "m.jsonl").read_text().splitlines()[5])
    assert run(corpus, out) == run(corpus, tmp_path / "fresh") == 0
    assert files(out) == files(tmp_path / "fresh")


@pytest.mark.parametrize("change", [replace_keeping_the_time, edit_the_manifest])
@pytest.mark.parametrize("whole_bytes", [1 << 30, 0])
def test_a_sources_fingerprint_goes_by_content(corpus, tmp_path, monkeypatch, change, whole_bytes):
    def fingerprint(folder):
        return source_fingerprint([folder / "m.jsonl"], None, None)

    monkeypatch.setattr(sources, "_WHOLE_BYTES", whole_bytes)
    copy = shutil.copytree(corpus, tmp_path / "copy", copy_function=shutil.copyfile)
    assert fingerprint(copy) == fingerprint(corpus)
    change(copy, None)
    assert fingerprint(copy) != fingerprint(corpus)
    for path in copy.glob("*.wav"):
        path.unlink()
    with pytest.raises(UserError, match="none of its audio"):
        fingerprint(copy)
