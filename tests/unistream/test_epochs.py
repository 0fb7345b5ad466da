"""One epoch holds every usable utterance exactly once, in every stream that has epochs."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests import epochs
from tests.epochs import ROWS, InMemory, corpus, dealt, usable, utterances
from tests.toys import TEXT
from tests.unistream.toys import NETWORK
from unistream_jax.data import packed_source
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.unistream.batches import AsrTask, RowShape, Source, TtsTask
from unistream_jax.unistream.feed import BranchSource, RowSource, encode_latents, training_stream
from unistream_jax.unistream.layouts import Kind, TimeAlignedLayout

SETTINGS = {"sources": (Source("x"),), "rows": ROWS, "row_length": 96}
TTS = TtsTask(**SETTINGS, layout=TimeAlignedLayout(voice_frames=8))
KINDS = {
    "asr": lambda split: RowSource(split, AsrTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0),
    "tts": lambda split: RowSource(split, TTS, TEXT, NETWORK.special_tokens, 0),
    "student": lambda split: BranchSource(split, TTS, TEXT, NETWORK.special_tokens, 0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_an_epoch_of_100_000_utterances_holds_each_usable_one_once(kind):
    epochs.check_a_large_epoch(KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_that_were_not_counted_lose_and_repeat_nothing(kind, monkeypatch):
    epochs.check_an_estimated_epoch(KINDS[kind], monkeypatch)


@pytest.fixture
def mostly_estimated(monkeypatch):
    return epochs.mostly_estimated(monkeypatch)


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
