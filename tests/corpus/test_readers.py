import json

import numpy as np
import pytest
import soundfile

from unistream_jax.corpus.readers.formats import reader
from unistream_jax.data.utterance import Problem, Utterance, Word
from unistream_jax.errors import UserError
from unistream_jax.text.words import split_words

WORDS = [{"word": "zo\u00eb", "start": 0, "end": 0.2}, {"word": "two", "start": 0.2, "end": 0.5}]
LINE = {"audio": "my clips/a.wav", "text": "Zo\u00eb - two.", "speaker": 7, "words": WORDS}


def write(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        soundfile.write(path, np.zeros(800), 16000)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def summary(items):
    return [
        (item.speaker, item.text.split(), item.split)
        if isinstance(item, Utterance)
        else item.message
        for item in items
    ]


@pytest.mark.parametrize("form", ["{}\n", "{}", "\ufeff{}\r\n\r\n", "\n  {}  \r"])
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, form):
    manifest = write(tmp_path / "m.jsonl", form.format(json.dumps(LINE, ensure_ascii=False)))
    words = Word("Zo\u00eb-", 0, 0.2), Word("two.", 0.2, 0.5)
    audio = tmp_path / LINE["audio"]
    assert list(reader("jsonl")(manifest)) == [
        Utterance(LINE["audio"], audio, "7", LINE["text"], words)
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"audio": ', "not valid JSON"),
        (b"[1]", "one JSON object"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        ({"audio": "a.wav", "speaker": "x"}, "text: Field required"),
        (LINE | {"text": 5}, "text: Input should be a valid string"),
        (LINE | {"text": "one two"}, "does not list the words"),
        (LINE | {"words": [WORDS[0], WORDS[1] | {"end": 0.1}]}, "out of order"),
        (LINE | {"words": [WORDS[0], WORDS[1] | {"end": float("nan")}]}, "out of order"),
    ],
)
def test_a_malformed_line_is_named_and_reading_goes_on(tmp_path, line, cause):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    bad, good = reader("jsonl")(
        write(tmp_path / "m.jsonl", b"\n%s\n%s" % (line, json.dumps(LINE).encode()))
    )
    assert bad.message.startswith(f"{tmp_path / 'm.jsonl'}:2: ") and cause in bad.message
    assert isinstance(good, Utterance)


def test_librispeech_keeps_its_test_sets_apart(tmp_path):
    for subset, speaker in (("test-clean", 1), ("train-clean-100", 2)):
        folder = tmp_path / subset / str(speaker) / "9"
        write(folder / f"{speaker}-9-0.FLAC")
        write(folder / f"{speaker}-9.trans.txt", f"{speaker}-9-0 A B\r\n")
    write(folder / "2-9.trans.txt", "2-9-0 A B\n2-9-1 LOST\n")
    unlisted = write(folder / "2-9-2.flac")
    assert summary(reader("librispeech")(tmp_path)) == [
        ("1", ["A", "B"], "test-clean"),
        ("2", ["A", "B"], None),
        f"{folder / '2-9.trans.txt'}:2: no audio file is named 2-9-1, or it is listed twice",
        f"{unlisted}: no transcript lists it",
    ]


def test_an4_reads_both_kinds_of_transcript(tmp_path):
    write(tmp_path / "etc/an4_train.transcription", "<s> GO ON </s> (an1-fash-b)\n")
    test = write(tmp_path / "etc/an4_test.transcription", "NO (cen2-mdms2-b)\nNO\n")
    write(tmp_path / "wav/an4_clstk/fash/an1-fash-b.flac")
    write(tmp_path / "wav/an4test_clstk/mdms2/cen2-mdms2-b.wav")
    assert summary(reader("an4")(tmp_path)) == [
        ("mdms2", ["NO"], "test"),
        f"{test}:2: expected 'WORDS (utterance-speaker-b)'",
        ("fash", ["GO", "ON"], None),
    ]


def test_a_folder_gives_speakers_and_optional_transcripts(tmp_path):
    for name in ("c.wav", "ann/A.WAV", "ann/._A.WAV", "bob/x/b.mp3"):
        write(tmp_path / name)
    write(tmp_path / "ann/a.TXT", "\ufeffone\r\n\r\ntwo")
    assert summary(reader("folder")(tmp_path)) == [
        (tmp_path.name, [], None),
        ("ann", ["one", "two"], None),
        ("bob", [], None),
    ]


def test_lone_punctuation_is_no_word():
    assert split_words('" a , b & 5 \u20ac ...') == ['"a,', "b", "&", "5", "\u20ac..."]


@pytest.mark.parametrize(
    ("reader", "folder", "utterances", "speakers"),
    [
        (reader("an4"), "an4", 948, 74),
        (reader("librispeech"), "LibriSpeech/train-clean-5", 1519, 28),
    ],
)
def test_real_corpora(real_speech, reader, folder, utterances, speakers):
    items = list(reader(real_speech / folder))
    assert not any(isinstance(item, Problem) for item in items)
    assert (len(items), len({item.speaker for item in items})) == (utterances, speakers)


def test_common_voice_as_a_spreadsheet_saves_it(tmp_path):
    rows = [
        "age\tClient_ID\tpath\tsentence\tup_votes\tlocale\tsegment",
        '\t"AB"\ta.mp3\t"Zoë, she said\t2\tzh-CN\t',
        "",
        "\tcd\tb.mp3\t\t2\tvi\t",
    ]
    (tmp_path / "dev.tsv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    good, bad = reader("common_voice")(tmp_path / "dev.tsv")
    assert (good.speaker, good.text, good.language) == ("ab", '"Zoë, she said', "zh-cn")
    assert (good.audio, good.split) == (tmp_path / "clips/a.mp3", "validation")
    assert "dev.tsv:4: needs" in bad.message
    (tmp_path / "validated.tsv").write_text("a\tb\n1\t2")
    with pytest.raises(UserError, match="needs a header with columns such as"):
        list(reader("common_voice")(tmp_path / "validated.tsv"))


def test_a_name_can_start_with_its_speaker(tmp_path):
    for name in ("103-1240-0.flac", "P225_001.wav"):
        (tmp_path / name).touch()
    assert [item.speaker for item in reader("named")(tmp_path)] == ["103", "p225"]
