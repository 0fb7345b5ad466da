import json
from collections import Counter

import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.toys import TEXT
from tests.unistream.toys import NETWORK
from unistream_jax.data import packed_source
from unistream_jax.data.labels import Label
from unistream_jax.data.packing import Share, plan_rows
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError
from unistream_jax.train import workers
from unistream_jax.unistream.batches import AsrTask, Rows, Source, TtsTask
from unistream_jax.unistream.feed import (
    RowSource,
    encode_latents,
    training_stream,
    validation_batches,
)
from unistream_jax.unistream.layouts import Kind

SETTINGS = {"sources": (Source("x"),), "rows": 4, "row_length": 96}


def store(folder, frame_counts, first=0):
    """Every value of utterance `n`'s latents is `n`. Its speaker is `n` modulo 3."""
    with write_data_set(folder) as writer:
        for n, frames in enumerate(frame_counts, start=first):
            label = Label(str(n), str(n % 3), 3200 * frames, (Word("do", 0.0, 0.2),))
            writer.add("train", label, latents=encode_latents(np.full((frames, 192), n)))
    return DataSet(folder)["train"]


@given(st.lists(st.integers(1, 50), max_size=200), st.integers(0, 9))
def test_a_plan_places_every_sequence_once_within_capacity(lengths, seed):
    rows = plan_rows(lengths, 50, np.random.default_rng(seed))
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= 50 for row in rows)


def test_packing_wastes_under_two_percent():
    rng = np.random.default_rng(0)
    lengths = rng.integers(30, 400, 5000).tolist()
    assert sum(lengths) / 2048 / len(plan_rows(lengths, 2048, rng)) > 0.98


def test_a_newer_or_damaged_data_set_is_refused(tmp_path):
    split = store(tmp_path / "data", [3])
    next(split.folder.glob("*labels*")).write_bytes(b"junk")
    with pytest.raises(UserError, match="damaged"):
        split.labels[0]
    next(split.folder.glob("*latents*")).unlink()
    with pytest.raises(UserError, match="missing"):
        split.read("latents", 0)
    (split.folder / "train.index").write_bytes(b"junk")
    with pytest.raises(UserError, match="index is damaged"):
        DataSet(split.folder)["train"].audio(0)
    header = split.folder / "dataset.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="version 99"):
        DataSet(split.folder)


def test_sources_are_mixed_by_duration_times_repeats(tmp_path):
    short, long = store(tmp_path / "a", [2] * 150), store(tmp_path / "b", [30] * 30, first=1000)
    sources = [
        RowSource(s, AsrTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0) for s in (short, long)
    ]
    stream = training_stream(sources, [2, 1], rows=4, seed=0)
    frames = np.concatenate([(b := stream[n]).acoustic[b.kinds == Kind.SPEECH] for n in range(60)])
    assert np.mean(frames[:, 0] < 1000) == pytest.approx(600 / 1500, abs=0.02)
    np.testing.assert_array_equal(stream[17].acoustic, stream[17].acoustic)


def test_rejections_are_counted_and_validation_holds_each_example_once(tmp_path):
    split = store(tmp_path / "data", [5, 33, 40, 6, 200])
    tts = RowSource(split, TtsTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0, min_draws=50)
    assert tts.rejections == {"a block has over 32 frames": 3}
    asr = RowSource(split, AsrTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0)
    assert asr.rejections == {"longer than a row of 96": 1}
    batches = validation_batches([asr], rows=4, count=2)
    assert sum(np.sum(batch.kinds == Kind.SPEECH) for batch in batches) == 5 + 33 + 40 + 6


def test_a_voice_prompt_is_another_utterance_of_the_speaker_and_conditions_drop_out(tmp_path):
    split = store(tmp_path / "data", [4] * 12)
    source = RowSource(split, TtsTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0, min_draws=1200)
    conditions = Counter()
    for example in (e for row in range(len(source)) for e in source.examples(row)):
        has_text = TEXT.encode_word("do")[0] in example.sequence.tokens
        conditions[example.voice is not None, has_text] += 1 / 1200
        if example.voice is not None:
            voice, own = example.voice[0, 0], example.speech[0, 0]
            assert voice != own and voice % 3 == own % 3
    expected = {(True, True): 0.8, (False, True): 0.1, (False, False): 0.1}
    assert conditions == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("shares", [[(0,), (1,)], [(0, 2), (1, 3)]])
def test_each_host_reads_only_its_share_of_the_same_batch(tmp_path, monkeypatch, shares):
    source = RowSource(
        store(tmp_path / "data", range(2, 40)), AsrTask(**SETTINGS), TEXT, NETWORK.special_tokens, 0
    )
    whole, read, row = training_stream([source], [1], 4, 0)[3], [], source.row
    monkeypatch.setattr(source, "row", lambda index, shape: read.append(index) or row(index, shape))
    for shards_held in shares:
        share = Share(shards_held, total=2 * len(shards_held))
        part = training_stream([source], [1], 4, 0, share)[3]
        np.testing.assert_array_equal(part.examples, whole.examples[share.of(4)])
    assert len(read) == len(set(read)) == 4


def test_hours_choose_the_same_random_part_for_every_task(tmp_path):
    split = store(tmp_path / "data", [15] * 60)

    def chosen(task, hours):
        source = RowSource(split, task(**SETTINGS), TEXT, NETWORK.special_tokens, 0, hours=hours)
        return {int(e.speech[0, 0]) for row in range(len(source)) for e in source.examples(row)}

    part = chosen(AsrTask, 39 / 3600)
    assert len(part) == 20 and part == chosen(TtsTask, 39 / 3600) != set(range(20))
    assert len(chosen(AsrTask, 5)) == 60


@pytest.fixture
def in_blocks(tmp_path, monkeypatch):
    """600 utterances that are planned as a large split is, 100 at a time."""
    for name, value in {
        "WHOLE_UTTERANCES": 200,
        "BLOCK_UTTERANCES": 100,
        "_FEWEST_RUNS": 150,
    }.items():
        monkeypatch.setattr(packed_source, name, value)
    split = store(tmp_path / "data", np.random.default_rng(0).integers(3, 20, 600).tolist())
    return lambda task=AsrTask: RowSource(split, task(**SETTINGS), TEXT, NETWORK.special_tokens, 0)


@pytest.mark.parametrize("task", [AsrTask, TtsTask])
def test_a_pass_over_blocks_holds_every_utterance_once(in_blocks, task):
    source = in_blocks(task)
    walks = [source.walk(0, lane, 2) for lane in range(2)]
    lengths = len(source) // 2, len(source) - len(source) // 2
    rows = [walk(n) for walk, length in zip(walks, lengths, strict=True) for n in range(length)]
    assert source.in_blocks and sorted(rows) == list(range(len(source)))
    seen = Counter(int(example.speech[0, 0]) for row in rows for example in source.examples(row))
    assert seen == Counter(range(600))
    assert [walks[0](n) for n in range(9)] != [
        walks[0](lengths[0] + n) - len(source) for n in range(9)
    ]


def test_a_host_reads_only_its_lanes_blocks_and_resumes_anywhere(in_blocks, monkeypatch):
    whole, source, read = training_stream([in_blocks()], [1], 32, 0), in_blocks(), []
    load = source._load
    monkeypatch.setattr(source, "_load", lambda number: read.append(number) or load(number))
    share = Share((3,), total=4)
    part = training_stream([source], [1], 32, 0, share)[10**6]
    np.testing.assert_array_equal(part.acoustic, whole[10**6].acoustic[share.of(32)])
    assert len(read) <= 3 < len(source._sizes)


def test_a_worker_builds_the_same_rows_and_sends_only_their_frames(in_blocks, tmp_path):
    stream = training_stream([in_blocks(TtsTask)], [1], 4, 0)
    workers.dump(stream.map(Rows.sparse), tmp_path / "pickle")
    loaded = workers.load(tmp_path / "pickle")
    for step in (0, 10**6, 7):
        assert len(loaded[step].acoustic) == np.sum(stream[step].kinds != Kind.TOKEN)
        chex.assert_trees_all_equal(loaded[step].dense(), stream[step], strict=True)
