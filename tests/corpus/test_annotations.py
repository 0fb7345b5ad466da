"""Other tools' word times, as those tools write them."""

import pytest

from tests.corpus.layouts import json_lines, wav, write
from tests.corpus.test_formats import text_grid
from unistream_jax.cli.main import main
from unistream_jax.corpus.readers.annotations import Annotations
from unistream_jax.data.shards import DataSet


def test_speakers_folders_may_reuse_a_textgrids_name(tmp_path):
    for name, word in {"ann/001": "yes", "bo/001": "no", "bo/002": "go"}.items():
        write(tmp_path / f"{name}.TextGrid", text_grid(words=[(word, 0, 1)]))
    found = Annotations(tmp_path)
    assert [*map(found.text, ["ann/001.wav", "c\\Bo\\001.flac", "001"])] == ["yes", "no", None]
    assert (found.text("001", "bo"), found.text("wavs/002.wav", "bo")) == ("no", "go")
    assert found.text("ann/002.wav", "ann") is None


@pytest.mark.parametrize("suffix", ["", " - words"])
def test_a_textgrid_may_have_a_tier_for_each_speaker(tmp_path, suffix):
    tiers = {f"ann{suffix}": [("go", 0, 1), ("on", 2, 3)], f"bo{suffix}": [("no", 1, 2)]}
    tiers["ann - phones"] = [("g", 0, 1)]
    found = Annotations(write(tmp_path / "a.TextGrid", text_grid(**tiers)))
    assert (found.text("a"), found.text("a", "Ann")) == ("go no on", "go on")
    assert found.text("a", "ann", ["Go,", "no", "on"]) == "go no on"
    assert found.text("a", "someone", ["no"]) == "no"


def test_label_goes_on_past_a_broken_textgrid(tmp_path):
    tiers = {"ann": [("go", 0.25, 0.5), ("on", 0.5, 1)], "bo": [("no", 1, 1.5), ("way", 1.5, 2)]}
    texts = {"ann/001": "go on", "bo/001": "no way", "bo/002": "lost"}
    for name in texts:
        write(tmp_path / f"{name}.wav", wav(seconds=2))
        write(tmp_path / f"grids/{name}.TextGrid", "junk" if "2" in name else text_grid(**tiers))
    lines = json_lines({"audio": f"{name}.wav", "text": text} for name, text in texts.items())
    manifest, raw, out = write(tmp_path / "m.jsonl", lines), tmp_path / "raw", tmp_path / "out"
    assert main(["prepare", str(manifest), "--out", str(raw), "--no-align"]) == 0
    assert main(["label", str(raw), "--out", str(out), "--times", str(tmp_path / "grids")]) == 0
    assert [label.words[0].start for label in DataSet(out)["train"].labels] == [0.25, 1]
    assert "bo/002.wav" in (out / "skipped.txt").read_text()


def test_a_broken_textgrid_costs_only_its_utterance(tmp_path, capsys):
    write(tmp_path / "a.TextGrid", "junk")
    write(tmp_path / "b.TextGrid", text_grid(words=[("go", 0, 1)]).rstrip())
    assert [*map(Annotations(tmp_path).text, "ab")] == [None, "go"]
    assert "a.TextGrid: is no valid TextGrid" in capsys.readouterr().err


def test_a_ctm_may_hold_alternatives_and_bad_lines(tmp_path, capsys):
    lines = ["0 1 we", "* * <ALT_BEGIN>", "1 1 are", "* * <ALT>", "1 1 were", "* * <ALT_END>"]
    lines += ["soon 1 lost", "2,5 0,5 here"]
    found = Annotations(write(tmp_path / "a.ctm", "".join(f"u 1 {line}\n" for line in lines)))
    assert [(w.text, w.end) for w in found.words("u")] == [("we", 1), ("are", 2), ("here", 3)]
    assert "a.ctm:7: expected" in capsys.readouterr().err


def test_hypotheses_go_on_past_a_bad_or_repeated_line(tmp_path):
    lines = '{"id": "a", "text": "x"}\n{"id": "a", "text": "y"}\n{"id"\n{"id": "b", "text": "z"}'
    assert [*map(Annotations(write(tmp_path / "h.jsonl", lines)).text, "ab")] == [None, "z"]
