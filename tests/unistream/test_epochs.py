"""One epoch holds every usable utterance exactly once, in every stream that has epochs."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from tests.toys import TEXT
from tests.unistream.toys import NETWORK
from unistream_jax.data import packed_source
from unistream_jax.data.index import ENTRY, SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import dealt_rows
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.data.share import Share
from unistream_jax.data.utterance import Word
from unistream_jax.flashtts.batches import TrackLayout, TrackSource
from unistream_jax.unistream.batches import AsrTask, RowShape, Source, TtsTask
from unistream_jax.unistream.feed import BranchSource, RowSource, encode_latents, training_stream
from unistream_jax.unistream.layouts import Kind, TimeAlignedLayout

ROWS = 32
SETTINGS = {"sources": (Source("x"),), "rows": ROWS, "row_length": 96}
TTS = TtsTask(**SETTINGS, layout=TimeAlignedLayout(voice_frames=8))
KINDS = {
    "asr": lambda split: RowSource(split, AsrTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0),
    "tts": lambda split: RowSource(split, TTS, TEXT, NETWORK.special_tokens, 0),
    "student": lambda split: BranchSource(split, TTS, TEXT, NETWORK.special_tokens, 0),
    "flashtts": lambda split: TrackSource(split, TrackLayout(), TEXT, 96, 0),
}


def corpus(count):
    """Later utterances are longer, and one in a hundred fits no row."""
    rng, words = np.random.default_rng(0), [(Word(x, 0.0, 0.2),) for x in ("do", "re", "sol")]
    frames = rng.integers(3, 8 + 12 * np.arange(count) // count)
    frames[::100] = 200
    return [
        Label(str(n), str(n // 50), 3200 * length, words[n % 3])
        for n, length in enumerate(frames.tolist())
    ]


class InMemory(SimpleNamespace):
    """A split's labels without records, which planning does not read."""

    def __init__(self, labels):
        index = np.zeros(len(labels), ENTRY)
        index["samples"], index["words"] = [label.samples for label in labels], 1
        index["speaker"] = [int(label.speaker) for label in labels]
        place = {"folder": Path("latents/data"), "name": "train"}
        super().__init__(labels=labels, index=index, speakers=SpeakerIndex(index), **place)

    def __len__(self):
        return len(self.labels)

    def read_labels(self, indices):
        return [self.labels[index] for index in indices]

    def holding(self, columns, indices):
        return self


def dealt(source, hosts, epochs=1):
    """The rows of as many batches as the epochs take, without those that begin the next."""
    steps = range(-(-epochs * len(source) // ROWS) + epochs - 1)
    streams = [dealt_rows([source], [1], ROWS, 0, Share((n,), hosts)) for n in range(hosts)]
    with patch.object(source, "_fetch", lambda number: None):  # Only to spare the reading ahead.
        batches = [[row for stream in streams for _, row in stream[step]] for step in steps]
    assert epochs > 1 or max(map(max, batches[:-1])) < len(source)
    return [row for batch in batches for row in batch if row < epochs * len(source)]


def utterances(source, rows):
    entries = (entry for row in sorted(rows) for entry in source.entries(row)[1])
    return Counter(getattr(entry, "draw", entry).utterance for entry in entries)


def usable(count):
    return Counter(n for n in range(count) if n % 100)


@pytest.fixture(scope="module")
def large():
    return InMemory(corpus(100_000))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_an_epoch_of_100_000_utterances_holds_each_usable_one_once(large, kind):
    source = KINDS[kind](large)
    rows = dealt(source, hosts=1)
    assert dealt(source, hosts=8) == rows
    assert utterances(source, rows) == usable(len(large))
    assert source.rejections.total() == 1000 and "sample" not in source.rejected


@pytest.fixture
def mostly_estimated(monkeypatch):
    """As in a corpus of millions, only the first 16 blocks' rows are counted."""
    sizes = {"WHOLE_UTTERANCES": 200, "BLOCK_UTTERANCES": 100, "_FEWEST_RUNS": 2000}
    for name, value in sizes.items():
        monkeypatch.setattr(packed_source, name, value)
    return InMemory(corpus(8000))


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_that_were_not_counted_lose_and_repeat_nothing(mostly_estimated, kind):
    source = KINDS[kind](mostly_estimated)
    assert source.sampled == 1600
    assert utterances(source, dealt(source, hosts=4)) == usable(8000)


def test_rows_beyond_a_blocks_margin_are_reported_and_come_in_the_next_epoch(
    mostly_estimated, monkeypatch, capsys
):
    monkeypatch.setattr(packed_source, "_MARGIN_DEVIATIONS", -1)
    source = KINDS["asr"](mostly_estimated)
    assert len(utterances(source, dealt(source, 1))) < len(usable(8000))
    assert "must wait for the next epoch" in capsys.readouterr().err
    assert utterances(source, dealt(source, 1, epochs=2)).keys() == usable(8000).keys()


def test_a_row_with_too_many_targets_becomes_two(mostly_estimated):
    source = KINDS["asr"](mostly_estimated)
    source.shape = source.shape._replace(targets=source.shape.targets // 2)
    rows = source._fitted(source.first_rows)
    assert [x for row in rows for x in row] == [x for row in source.first_rows for x in row]
    assert max(RowShape.used_by(x.needs for x in row).targets for row in rows) <= source.shape[1]


def test_the_batches_of_stored_blocks_hold_every_frame(tmp_path, monkeypatch):
    sizes = {"WHOLE_UTTERANCES": 50, "BLOCK_UTTERANCES": 50, "COUNTED_BLOCKS": 16}
    for name, value in sizes.items():
        monkeypatch.setattr(packed_source, name, value)
    labels = [label for label in corpus(1200) if label.frames < 200]
    with write_data_set(tmp_path / "data") as writer:
        for label in labels:
            latents = np.full((label.frames, 192), int(label.id))
            writer.add("train", label, latents=encode_latents(latents))
    source = RowSource(DataSet(tmp_path / "data")["train"], TTS, TEXT, NETWORK.special_tokens, 0)
    stream = training_stream([source], [1], 1, 0)
    batches = (stream[step] for step in range(len(source)))
    frames = Counter(x for b in batches for x in b.acoustic[b.kinds == Kind.SPEECH][:, 0].tolist())
    assert frames == {int(label.id): label.frames for label in labels}


def test_a_voice_prompt_is_cut_rather_than_cost_its_utterance():
    labels = [replace(label, samples=3200 * 20) for label in corpus(40)]
    task = replace(TTS, row_length=34, layout=TimeAlignedLayout(voice_frames=20))
    source = RowSource(InMemory(labels), task, TEXT, NETWORK.special_tokens, 0)
    assert not source.rejections and len(utterances(source, range(len(source)))) == 40
