"""The readers of large corpora, through `prepare`, on files saved as users save them."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.audio import files
from unistream_jax.audio.timebase import excerpts
from unistream_jax.corpus.prepare import prepare
from unistream_jax.corpus.readers.formats import reader
from unistream_jax.corpus.readers.split_names import Validation
from unistream_jax.data.utterance import Problem, Utterance

TEXT = 'She said "Zoë, go".'
AUDIO = "my clips/日本 a.WAV"
STEPS = np.repeat([0.1, 0.2, 0.3], 24000)  # The level tells which second this is.


def audio_bytes(kind="WAV", samples=STEPS):
    soundfile.write(buffer := io.BytesIO(), samples, 24000, format=kind)
    return buffer.getvalue()


def archive(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))


def lines(*objects):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)


RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": AUDIO}]}
SUPERVISION = {"id": "u", "recording_id": "r", "duration": 1, "text": TEXT, "speaker": "Ann"}
SEGMENT = {"sid": "u", "begin_time": 1, "end_time": 2, "subsets": ["{XL}"]}
GIGA = {"aid": "ANN", "path": AUDIO, "segments": [SEGMENT | {"text_tn": TEXT[:-1] + " <PERIOD>"}]}
CORPORA = {
    "kaldi": {
        "wav.scp": f"r {AUDIO}\n",
        "segments": "u r 1 2\n",
        "text": f"u {TEXT}\n",
        "utt2spk": "u Ann\n",
    },
    "nemo": {
        "m.JSON": lines(
            {"audio_filepath": AUDIO, "offset": 1, "duration": 1, "text": TEXT, "speaker": "Ann"}
        )
    },
    "lhotse": {
        "x_recordings.JSONL": lines(RECORDING),
        "x_supervisions.JSONL": lines(SUPERVISION | {"start": 1}),
    },
    "lhotse cuts": {
        "cuts.jsonl.GZ": lines(
            {"id": "c", "start": 0.75, "recording": RECORDING}
            | {"supervisions": [SUPERVISION | {"start": 0.25}]}
        )
    },
    "gigaspeech": {"G.JSON": json.dumps({"audios": [GIGA]}, ensure_ascii=False, indent=1)},
    "emilia": {"EN.JSONL": lines({"id": "u", "wav": AUDIO, "text": f" {TEXT}", "speaker": "Ann"})},
}


def save(folder, texts, messy=False):
    (folder / AUDIO).parent.mkdir(parents=True, exist_ok=True)
    (folder / AUDIO).write_bytes(audio_bytes())
    for name, text in texts.items():
        content = ("\ufeff" + text.replace("\n", "\r\n\r\n") if messy else text).encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith("GZ") else content)
    return folder / name if name.endswith("JSON") else folder


def stored(source, corpus_format, out, **options):
    data = prepare(source, corpus_format, out, 0, None, **options)
    return [
        (name, label.speaker, label.text, label.seconds, round(float(np.median(split.audio(i))), 2))
        for name, split in data.splits.items()
        for i, label in enumerate(split.labels)
    ]


@pytest.mark.parametrize("messy", [False, True])
@pytest.mark.parametrize("name", CORPORA)
def test_each_format_gives_the_same_record_however_it_was_saved(tmp_path, name, messy):
    source = save(tmp_path / "corpus", CORPORA[name], messy)
    seconds = 3 if name == "emilia" else 1
    assert stored(source, name.split()[0], tmp_path / "d") == [("train", "ann", TEXT, seconds, 0.2)]


def test_a_command_is_refused_by_name_and_never_run(tmp_path):
    command = f"touch {tmp_path}/ran"
    recording = {
        "id": "piped",
        "sources": [{"type": "command", "channels": [0], "source": command}],
    }
    texts = {
        "wav.scp": f"piped {command} |\n",
        "cuts.jsonl": lines({"id": "c", "duration": 1, "recording": recording}),
    }
    for name in ("kaldi", "lhotse"):
        (problem,) = reader(name)(save(tmp_path, texts))
        assert "piped: its audio comes from a command, which is never run" in problem.message
    assert not (tmp_path / "ran").exists()


def test_gigaspeech_decodes_a_recording_once_and_keeps_its_subsets_apart(tmp_path, monkeypatch):
    segments = [
        SEGMENT | {"sid": "c", "begin_time": 2, "end_time": 3, "text_tn": "NO <COMMA> GO"},
        SEGMENT | {"sid": "a", "begin_time": 0, "end_time": 1, "text_tn": "<MUSIC>"},
        SEGMENT | {"sid": "b", "text_tn": "HM <QUESTIONMARK>", "subsets": ["{TEST}"]},
        SEGMENT | {"sid": "small", "text_tn": "X", "subsets": ["{S}"]},
        SEGMENT | {"sid": "late", "begin_time": 2.5, "end_time": 9, "text_tn": "X"},
    ]
    cut_short = json.dumps({"audios": [GIGA | {"segments": segments}, GIGA]})[:-20]
    source, opened, real = save(tmp_path, {"G.JSON": cut_short}), [], files._open
    monkeypatch.setattr(files, "_open", lambda audio: opened.append(audio) or real(audio))
    assert stored(source, "gigaspeech", tmp_path / "d") == [
        ("train", "ann", "", 1, 0.1),
        ("train", "ann", "No, go", 1, 0.3),
        ("test", "ann", "Hm?", 1, 0.2),
    ]
    late, broken = (tmp_path / "d/skipped.txt").read_text().splitlines()
    assert len(opened) == 1 and late.startswith("late: ") and "not valid UTF-8 JSON" in broken
    assert [row[2] for row in stored(source, "gigaspeech", tmp_path / "s", subset="s")] == [
        "Hm?",
        "X",
    ]


def test_tars_are_read_in_place(tmp_path):
    entry = {"_id": "x", "text": " hi", "speaker": "Bo", "language": "en"}
    members = {
        "k.json": json.dumps(entry).encode(),
        "k.MP3": audio_bytes("MP3"),
        "lone.json": b"{}",
    }
    archive(tmp_path / "EN.TAR", members)
    assert [row[:3] for row in stored(tmp_path, "emilia", tmp_path / "e")] == [
        ("train", "bo", "hi")
    ]
    assert "lone: needs both" in (tmp_path / "e/skipped.txt").read_text()
    (tmp_path / "cut.tar").write_bytes((tmp_path / "EN.TAR").read_bytes()[:1024])
    assert "is no whole, uncompressed tar" in next(reader("emilia")(tmp_path / "cut.tar")).message

    shar = {"id": "r", "sources": [{"type": "shar", "channels": [0]}]}
    cut = {"id": "c", "start": 7, "recording": shar, "supervisions": [SUPERVISION | {"start": 2}]}
    nemo = {
        "audio_filepath": "c-sub1.wav",
        "shard_id": 0,
        "offset": 2,
        "text": TEXT,
        "label": "ann",
    }
    save(tmp_path, {"cuts.000000.jsonl": lines(cut), "m.json": lines(nemo)})
    for name, tar, manifest in [
        ("lhotse", "recording.000000.tar", "cuts.000000.jsonl"),
        ("nemo", "audio_0.tar", "m.json"),
    ]:
        archive(tmp_path / tar, {"c.flac": audio_bytes("FLAC")})
        assert stored(tmp_path / manifest, name, tmp_path / name) == [
            ("train", "ann", TEXT, 1, 0.3)
        ]


def test_lhotse_gives_channels_alignments_and_test_sets(tmp_path):
    stereo = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "two.wav"}]}
    timed = {"start": 0.5, "channel": 1, "text": "Go on", "language": "English"}
    timed["alignment"] = {"word": [["", 1, 0.1, None], ["go", 1.1, 0.3], ["on", 1.4, 0.5]]}
    cut = {"id": "c", "start": 0.5, "recording": stereo, "supervisions": [SUPERVISION | timed]}
    source = save(tmp_path, {"x_cuts_test-clean.jsonl": lines(cut)})
    (tmp_path / "two.wav").write_bytes(audio_bytes(samples=np.column_stack([STEPS, -STEPS])))
    split = prepare(source, "lhotse", tmp_path / "d")["test-clean"]
    assert np.median(split.audio(0)) == pytest.approx(-0.2, abs=1e-3)
    (label,) = split.labels
    assert [(w.text, w.start, w.end) for w in label.words] == [("Go", 0.1, 0.4), ("on", 0.4, 0.9)]
    assert label.language == "en"


def test_libritts_takes_the_normalized_text(tmp_path):
    for subset in ("dev-clean", "train-clean-100"):
        (folder := tmp_path / "c" / subset / "7/9").mkdir(parents=True)
        (folder / f"7_9_{subset}.wav").write_bytes(audio_bytes())
        (folder / f"7_9_{subset}.original.txt").write_text("No. 2")
        (folder / f"7_9_{subset}.NORMALIZED.TXT").write_text("Number two")
    found = [row[:3] for row in stored(tmp_path / "c", "libritts", tmp_path / "d")]
    assert found == [("dev-clean", "7", "Number two"), ("train", "7", "Number two")]


@pytest.mark.parametrize(
    ("name", "source", "utterances", "commands"),
    [
        ("kaldi", "lhotse/mini_librispeech", 0, 38),
        ("lhotse", "lhotse/mini_librispeech/lhotse", 0, 38),
        ("lhotse", "lhotse/ljspeech/cuts.json", 2, 0),
        ("nemo", "nemo/asr/an4_val.json", 10, 0),
    ],
)
def test_real_manifests(real_speech, name, source, utterances, commands):
    items = list(reader(name)(real_speech / "formats" / source))
    assert sum(isinstance(item, Utterance) for item in items) == utterances
    assert ["never run" in x.message for x in items if isinstance(x, Problem)] == [True] * commands


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30))), st.integers(1, 20))
def test_excerpts_equal_slices(pairs, block):
    whole, spans = np.arange(50, dtype="f"), sorted((start, start + n) for start, n in pairs)
    found = excerpts(np.split(whole, range(block, 50, block)), spans)
    assert [piece.tolist() for piece in found] == [whole[a:b].tolist() for a, b in spans]


def sides(speakers):
    validation = Validation(0.1)
    corpus = [Utterance(f"{s}-{n}", None, str(s)) for s in range(speakers) for n in range(50)]
    for item in corpus:
        validation.note(item)
    return {item.id: validation.split(None, item.speaker, item.id) for item in corpus}


def test_speakers_keep_their_side_as_data_is_added():
    few, many = sides(40), sides(300)
    held_out = [name.partition("-")[0] for name, side in many.items() if side == "validation"]
    assert few.items() < many.items() and len(held_out) == 50 * len(set(held_out))
    assert 18 < len(set(held_out)) < 42
    assert 0 < [*sides(1).values()].count("validation") < 15
