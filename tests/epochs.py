"""Made-up splits, and the checks that an epoch holds every usable utterance exactly once."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from unistream_jax.data import packed_source
from unistream_jax.data.index import ENTRY, SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import dealt_rows
from unistream_jax.data.packing import Share
from unistream_jax.data.utterance import Word

ROWS = 32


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


def check_a_large_epoch(make_source):
    source = make_source(InMemory(corpus(100_000)))
    rows = dealt(source, hosts=1)
    assert dealt(source, hosts=8) == rows
    assert utterances(source, rows) == usable(100_000)
    assert source.rejections.total() == 1000 and "sample" not in source.rejected


def mostly_estimated(monkeypatch):
    """Returns a split of which, as in a corpus of millions, only 16 blocks' rows are counted."""
    sizes = {"WHOLE_UTTERANCES": 200, "BLOCK_UTTERANCES": 100, "_FEWEST_RUNS": 2000}
    for name, value in sizes.items():
        monkeypatch.setattr(packed_source, name, value)
    return InMemory(corpus(8000))


def check_an_estimated_epoch(make_source, monkeypatch):
    source = make_source(mostly_estimated(monkeypatch))
    assert source.sampled == 1600
    assert utterances(source, dealt(source, hosts=4)) == usable(8000)
