import errno
import json
import pickle
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from unistream_jax import faults
from unistream_jax.data import shard_reader
from unistream_jax.data.index import ENTRY
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import TransientError, UserError


def numbered(folder, count):
    with write_data_set(folder) as writer:
        for n in range(count):
            writer.add("train", Label(f"u{n}", f"s{n % 3}", 2400, None), latents=b"%d" % n)
    return DataSet(folder)


def test_a_data_set_in_use_is_pickled_without_its_index(tmp_path):
    data = numbered(tmp_path / "data", 500)
    split = data["train"]
    assert split.labels[7].id == "u7" and len(split.speakers) == 3
    pickled = pickle.dumps((data, split.labels, split.holding(["latents"], np.array([3]))))
    assert len(pickled) < split.index.nbytes / 10
    again, labels, view = pickle.loads(pickled)
    assert again["train"].read("latents", 499) == b"499" and labels[8].id == "u8"
    (tmp_path / "data/train.latents.00000.array_record").unlink()
    assert view.read("latents", 3) == b"3"


def test_a_network_file_systems_outage_is_not_taken_for_damage(tmp_path, monkeypatch):
    split = numbered(tmp_path / "data", 5)["train"]
    assert len(split.index) == 5
    monkeypatch.setattr(faults, "FIRST_WAIT_SECONDS", 0)
    with monkeypatch.context() as outage:
        stale = Mock(read=Mock(side_effect=RuntimeError("read() failed")))
        outage.setattr(shard_reader, "ArrayRecordReader", lambda *_: stale)
        outage.setattr(Path, "open", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        with pytest.raises(TransientError, match="Stale file handle"):
            split.read("latents", 1)
    assert split.read("latents", 1) == b"1"


def as_released(folder):
    """Rewrites a data set at version 2, which had no checksums."""
    header = json.loads((folder / "dataset.json").read_text())
    for name, split in DataSet(folder).splits.items():
        (folder / f"{name}.index").write_bytes(split.index[[*ENTRY.names]].astype(ENTRY).tobytes())
        del header["splits"][name]["columns"], header["splits"][name]["index_sha256"]
    del header["drawn_validation"]
    (folder / "dataset.json").write_text(json.dumps(header | {"version": 2}))


def contents(folder):
    split = DataSet(folder)["train"]
    return list(split.labels), split.read_many("latents", range(len(split))), split.index.tolist()


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("zeroed", [slice(0, 100), slice(300, None), slice(400, 450)])
def test_a_partly_zeroed_index_is_refused(tmp_path, released, zeroed):
    fingerprint = numbered(tmp_path, 30).fingerprint
    if released:
        as_released(tmp_path)
    assert contents(tmp_path)[1] == [b"%d" % n for n in range(30)]
    assert DataSet(tmp_path).fingerprint == fingerprint
    index = np.fromfile(tmp_path / "train.index", np.uint8)
    index[zeroed] = 0
    index.tofile(tmp_path / "train.index")
    with pytest.raises(UserError, match="train: its index is damaged"):
        DataSet(tmp_path)["train"].labels[0]


def test_damage_anywhere_is_refused_or_changes_nothing(tmp_path):
    numbered(tmp_path, 30)
    expected, rng, refused = contents(tmp_path), np.random.default_rng(0), 0
    for path in sorted(tmp_path.glob("train.*")):
        whole = np.fromfile(path, np.uint8)
        for start in rng.choice(np.flatnonzero(whole), 40):
            damaged = whole.copy()
            damaged[start : start + rng.choice([1, 200])] = 0
            damaged.tofile(path)
            try:
                assert contents(tmp_path) == expected
            except UserError as error:
                refused += "damaged" in str(error)
        whole.tofile(path)
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("train.index", False),
        ("train.latents.00000.array_record", False),
        ("train.labels.00000.array_record", False),
        ("train.labels.00000.array_record", True),
    ],
)
def test_another_data_sets_file_is_refused(tmp_path, name, released):
    numbered(tmp_path / "ours", 5)
    with write_data_set(tmp_path / "theirs") as writer:
        for n in range(5):
            writer.add("train", Label(f"u{n}", "x", 2400 + released, None), latents=b"other")
    if released:
        as_released(tmp_path / "ours")
    (tmp_path / "theirs" / name).replace(tmp_path / "ours" / name)
    with pytest.raises(UserError, match="is damaged"):
        contents(tmp_path / "ours")


def test_a_shard_that_is_taken_over_keeps_its_checksums(tmp_path):
    source = numbered(tmp_path / "source", 5)["train"]
    with write_data_set(tmp_path / "kept") as writer:
        for n in (1, 4):
            writer.add("train", source.labels[n], n)
        writer.link(source, "latents", 0, "")
    kept = DataSet(tmp_path / "kept")["train"]
    assert kept.read_many("latents", [0, 1]) == [b"1", b"4"]
    assert kept.checksums("latents", kept.index) == [zlib.crc32(b"1"), zlib.crc32(b"4")]


def test_version_1_is_refused(tmp_path):
    numbered(tmp_path, 3)
    header = json.loads((tmp_path / "dataset.json").read_text())
    (tmp_path / "dataset.json").write_text(json.dumps(header | {"version": 1}))
    with pytest.raises(UserError, match="format version 1"):
        DataSet(tmp_path)
