"""Held-out sets stay held out, and a drawn validation set has the size that was asked for."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.layouts import FORMATS, Corpus, clips, json_lines, wav, write
from unistream_jax.corpus.catalogue import catalogue
from unistream_jax.corpus.readers.formats import read_corpus
from unistream_jax.corpus.readers.split_names import Validation
from unistream_jax.data.utterance import Utterance

NAMES = {
    **dict.fromkeys(["test", "TEST", "Testing", "test_set", "TestSet"], "test"),
    **dict.fromkeys(["dev", "Val", "valid", "validation", "train_dev"], "validation"),
    **{name: name for name in ["eval", "test-clean", "dev_other", "test_eval92", "holdout"]},
}


def listed(items, share):
    return [entry for entries in catalogue(items, Validation(share)) for entry in entries]


def splits(*sources, corpus_format=None, share=0, **options):
    items = read_corpus(sources, corpus_format, **options)
    return Counter(entry["split"] for entry in listed(items, share))


# AN4's splits are named by its transcripts alone.
@pytest.mark.parametrize("corpus_format", [name for name in FORMATS if name != "an4"])
def test_a_held_out_set_stays_held_out_under_its_usual_names(tmp_path, corpus_format):
    for number, (name, split) in enumerate(NAMES.items()):
        root = tmp_path / "home/dev" / str(number)
        part = getattr(Corpus(root), corpus_format)
        held_out = part(name, clips(10))
        assert splits(held_out, share=0.3) == {split: 3}, name
        train = part("train", clips())
        assert splits(train, held_out) == {"train": 3, split: 3}, name
        assert splits(root) == {"train": 3, split: 3}, name


@pytest.mark.parametrize(("name", "split"), [*NAMES.items(), ("Train-Clean-100", "train")])
def test_a_column_names_a_split(tmp_path, name, split):
    expected = name.lower() if split == "test" else split
    line = {"audio_filepath": "a.wav", "text": "go", "split": name}
    assert splits(write(tmp_path / "m.csv", f"audio,text,Split\na.wav,go,{name}")) == {expected: 1}
    assert splits(write(tmp_path / "m.json", json_lines([line]))) == {expected: 1}


@pytest.mark.parametrize("corpus_format", FORMATS)
@pytest.mark.parametrize(
    "folder",
    ["home/dev", "Users/val/dev/corpus", "test/eval/x", "test_the_dev_0", "latest", "tr_no_dev"],
)
def test_unrelated_folders_hold_nothing_out(tmp_path, corpus_format, folder):
    part = getattr(Corpus(tmp_path / folder), corpus_format)("all", clips())
    assert splits(part, corpus_format=corpus_format) == {"train": 3}


def test_an_unusual_name_counts_beside_its_training_set(tmp_path):
    held_out = Corpus(tmp_path).kaldi("test_yesno", clips())
    assert splits(held_out) == {"train": 3}
    Corpus(tmp_path).kaldi("train_yesno", clips(10))
    assert splits(held_out) == {"test_yesno": 3}
    assert splits(held_out, split="train") == {"train": 3}


def test_split_folders_are_not_speakers(tmp_path):
    for name in ("train/0", "test/0", "test/ann/1"):
        write(tmp_path / f"{name}.wav", wav())
    entries = listed(read_corpus([tmp_path], "folder"), 0)
    found = [(entry["split"], entry["speaker"]) for entry in entries]
    assert found == [("test", "test/0.wav"), ("test", "ann"), ("train", "train/0.wav")]


def test_the_names_of_audio_count_where_they_set_some_of_it_apart(tmp_path):
    def manifest(*names):
        lines = json_lines({"audio": str(tmp_path / name), "text": ""} for name in names)
        return write(tmp_path / "lists/all.jsonl", lines)

    assert splits(manifest("test-clean/1/a.wav", "test.wav")) == {"test-clean": 1, "train": 1}
    assert splits(manifest("test-clean/1/a.wav")) == {"train": 1}
    assert splits(manifest("test_1.wav", "train_1.wav")) == {"test": 1, "train": 1}


def test_common_voice_keeps_its_test_and_dev_clips_out_of_train(tmp_path):
    corpus, (a, b, c), more = Corpus(tmp_path / "en"), clips(), clips(10)
    for name, own in {"validated": [a, b, c, *more], "test": [a], "dev": [b], "train": [c]}.items():
        corpus.common_voice(name, own)
    corpus.common_voice("invalidated", clips(20))
    tables = [tmp_path / f"en/{name}.tsv" for name in ("validated", "test")]
    for sources in ([tmp_path], [tmp_path / "en"], tables[:1], tables):
        assert splits(*sources, share=0.5) == {"train": 4, "validation": 1, "test": 1}


@pytest.mark.parametrize("order", [1, -1])
def test_audio_that_a_test_set_lists_is_in_no_other_split(tmp_path, order):
    corpus = Corpus(tmp_path)
    sources = [corpus.nemo("all", clips()), corpus.emilia("test", clips()[:1])]
    assert splits(*sources[::order]) == {"train": 2, "test": 1}


def test_a_segment_that_overlaps_a_test_segment_is_not_trained_on(tmp_path):
    segments = {"all": "0,290\nr.wav,,290,310\nr.wav,,320,330", "test": "305,320"}
    tables = [
        write(tmp_path / f"{x}.csv", f"audio,text,start,end\nr.wav,,{segments[x]}")
        for x in segments
    ]
    found = [entry.get("split") or entry["problem"] for entry in listed(read_corpus(tables), 0)]
    assert found[1].startswith("r.wav@290.0: left out of train")
    assert [found[0], *found[2:]] == ["train", "test", "train"]


@pytest.mark.parametrize("corpus_format", ["folder", "audiofolder"])
def test_twins_stay_on_one_side(tmp_path, corpus_format):
    for number in range(40):
        for suffix in ("wav", "flac"):
            write(tmp_path / f"{number}.{suffix}", b"")
    entries = listed(read_corpus([tmp_path], corpus_format), 0.3)
    sides = Counter((Path(entry["id"]).stem, entry["split"]) for entry in entries)
    assert set(sides.values()) == {2} and 10 < sum(x == "validation" for _, x in sides) < 14


def test_a_twin_follows_the_one_that_is_held_out(tmp_path):
    table = "audio,text,split\na.wav,go,train\na.flac,go,test\nb.wav,no,\n"
    assert splits(write(tmp_path / "m.csv", table)) == {"test": 2, "train": 1}


def drawn(sizes, share, prefix="s"):
    """Each utterance's speaker and side."""
    names = [
        (f"{prefix}{s}", f"{prefix}{s}-{n}") for s, size in enumerate(sizes) for n in range(size)
    ]
    items = (Utterance(name, Path(f"{name}.wav"), speaker) for speaker, name in names)
    return [(entry["speaker"], entry["split"] == "validation") for entry in listed(items, share)]


SHARES = st.sampled_from([0.05, 0.1, 0.2, 0.3, 0.5])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=20), SHARES, st.text("abc", max_size=4))
def test_the_share_holds_on_a_small_corpus(sizes, share, prefix):
    held_out = sum(side for _, side in drawn(sizes, share, prefix))
    assert (
        abs(held_out - share * sum(sizes))
        <= max(0.4 * share * (1 - share) * sum(sizes), 0.5) + 1e-6
    )


@pytest.mark.parametrize("share", [0.1, 0.2])
@pytest.mark.parametrize("speakers", range(8, 24))
def test_whole_speakers_are_held_out_where_there_are_enough(speakers, share):
    sides = set(drawn([4] * speakers, share))
    assert len(sides) == speakers and any(side for _, side in sides)


def test_few_speakers_change_sides_as_a_small_corpus_grows():
    steps = [set(drawn([3] * speakers, 0.2)) for speakers in range(10, 40)]
    assert max(len(before - after) for before, after in itertools.pairwise(steps)) <= 1
