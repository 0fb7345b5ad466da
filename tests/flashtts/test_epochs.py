"""One epoch of tracks holds every usable utterance exactly once."""

import pytest

from tests import epochs
from tests.toys import TEXT
from unistream_jax.flashtts.batches import TrackLayout, TrackSource


def source(split):
    return TrackSource(split, TrackLayout(), TEXT, 96, 0)


@pytest.mark.slow
def test_an_epoch_of_100_000_utterances_holds_each_usable_one_once():
    epochs.check_a_large_epoch(source)


def test_blocks_that_were_not_counted_lose_and_repeat_nothing(monkeypatch):
    epochs.check_an_estimated_epoch(source, monkeypatch)
