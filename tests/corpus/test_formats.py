"""Every format: its detection, and its records however the files were saved."""

import itertools
import json

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.layouts import (
    FORMATS,
    Corpus,
    Style,
    clips,
    json_lines,
    wav,
    write,
    write_parquet,
    write_tar,
)
from unistream_jax.audio.files import read_audio
from unistream_jax.corpus.catalogue import catalogue, unlisted
from unistream_jax.corpus.prepare import fetched, prepare
from unistream_jax.corpus.readers.formats import BUILT_IN_READERS, detect_format, read_corpus
from unistream_jax.corpus.readers.split_names import Validation
from unistream_jax.data.utterance import Problem
from unistream_jax.errors import UserError
from unistream_jax.locations import locate


def read(source, corpus_format=None, **options):
    """The items as `prepare` gets them."""
    sources = source if isinstance(source, list) else [source]
    items = read_corpus(sources, corpus_format, **options)
    return [unlisted(entry) for listed in catalogue(items, Validation(0)) for entry in listed]


def said(items):
    return [x.message if isinstance(x, Problem) else (x.speaker, x.text.strip()) for x in items]


def stored(source, out):
    """Each record's id, seconds and level."""
    split = prepare(source, None, out, 0, None)["train"]
    levels = (round(float(np.median(split.audio(n))), 3) for n in range(len(split)))
    return [(x.id, x.seconds, level) for x, level in zip(split.labels, levels, strict=True)]


def test_the_layouts_cover_every_reader():
    assert {BUILT_IN_READERS[name] for name in FORMATS} == set(BUILT_IN_READERS.values())


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_detected_and_stored(tmp_path, name):
    part = getattr(Corpus(tmp_path / "c"), name)("train", clips())
    assert detect_format(part) == detect_format(tmp_path / "c") == name
    assert said(read(part)) == said(read(tmp_path / "c")) == [c[1:] for c in clips()]
    records = stored(tmp_path / "c", tmp_path / "data")
    assert [seconds for _, seconds, _ in records] == [0.1] * 3
    assert len({level for _, _, level in records}) == 3


STYLES = st.builds(
    Style,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, ",", ";", "\t", "|"]),
    *[st.booleans()] * 3,
)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(style=STYLES)
def test_records_do_not_depend_on_how_the_files_were_saved(tmp_path_factory, name, style):
    root = tmp_path_factory.getbasetemp() / f"saved-{name}"
    clean = read(getattr(Corpus(root), name)("train", clips()))
    assert read(getattr(Corpus(root, style), name)("train", clips())) == clean


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_detected_and_read_in_a_bucket(tmp_path, monkeypatch, name):
    pytest.importorskip("gcsfs")
    from tests.bucket import Bucket

    for part, own in (("train", clips()), ("test", clips(10))):
        getattr(Corpus(tmp_path / "bucket/c"), name)(part, own)
    Bucket(tmp_path).install(monkeypatch)
    local, remote = read(tmp_path / "bucket/c"), read(locate("gs://bucket/c"))
    assert [(x.id, x.speaker, x.text, x.split) for x in remote] == [
        (x.id, x.speaker, x.text, x.split) for x in local
    ]
    np.testing.assert_array_equal(*(read_audio(fetched(x[0].audio)) for x in (remote, local)))


def test_an_ambiguous_folder_is_refused_with_its_candidates(tmp_path):
    with pytest.raises(UserError, match="holds no audio and no manifest"):
        detect_format(tmp_path)
    Corpus(tmp_path).kaldi("all", clips())
    Corpus(tmp_path).nemo("all", clips())
    with pytest.raises(UserError, match=r"may be kaldi \(.*wav.scp\) or nemo \(.*--format"):
        detect_format(tmp_path)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("an4", "an4"),
        ("LibriSpeech", "librispeech"),
        ("speakers251", "named"),
        ("common_voice", "common_voice"),
        ("formats/lhotse/mini_librispeech", "kaldi"),
        ("formats/lhotse/mini_librispeech/lhotse", "lhotse"),
        ("formats/lhotse/lsmix", "lhotse"),
        ("formats/lhotse/ljspeech", "lhotse"),
        ("formats/nemo", "nemo"),
    ],
)
def test_real_corpora_are_detected(real_speech, source, name):
    assert detect_format(real_speech / source) == name


@pytest.mark.parametrize("name", [None, "ljspeech", "folder"])
def test_ljspeech_keeps_its_bare_quotation_marks(tmp_path, name):
    texts = ['"Open, he said', "in between", 'and closed."', '"Whole."']
    lines = [f"LJ-{n}|raw {n}|{text}\n" for n, text in enumerate(texts)] + ["LJ-4|only raw|\n"]
    write(tmp_path / "LJ/metadata.csv", "".join(lines))
    paths = [write(tmp_path / f"LJ/wavs/LJ-{n}.wav", wav()) for n in range(5)]
    items = read(tmp_path / "LJ", name)
    assert said(items) == [("lj", text) for text in [*texts, "only raw"]]
    assert [item.location for item in items] == paths


@pytest.mark.parametrize(
    ("table", "speakers"),
    [
        ("wavs/a.wav|7|go on\nwavs/b.wav|8|no\n", ["7", "8"]),
        ("a|go on|Ann\nb|no|Bo\n", ["ann", "bo"]),
        ("a.wav\tgo on\nb.wav\tno\n", ["a.wav", "b.wav"]),
        ("ID;Sentence\na;go on\nb;no\n", ["a", "b"]),
        (
            'sep=,\nMy takes\n,text,file,speaker\n0,"go\non",a.wav,N/A\n1,no,b.wav,\n',
            ["a.wav", "b.wav"],
        ),
        ("path,text\na.wav,go on\npath,text\n# more\nb.wav,no,\n", ["a.wav", "b.wav"]),
    ],
)
def test_tables_as_people_write_them(tmp_path, table, speakers):
    paths = [write(tmp_path / f"wavs/{name}.wav", wav()) for name in "ab"]
    items = read(write(tmp_path / "list.txt", table))
    assert said(items) == list(zip(speakers, ["go on", "no"], strict=True))
    assert [item.location for item in items] == paths


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_bad_row_costs_only_itself(tmp_path, delimiter):
    rows = ["audio,text", 'a.wav,"open', "b.wav,one,two", 'c.wav,closed"', ",lost", "é.wav,no"]
    table = write(tmp_path / "m.csv", "\n".join(rows).replace(",", delimiter).encode("cp1252"))
    opened, wide, closed, lost, accent = said(read(table))
    assert (opened[1], closed[1]) == ('"open', 'closed"')
    assert ":3: has 3 cells for 2 columns" in wide and ":5: audio: names no" in lost
    assert ":6: not UTF-8" in accent


def test_a_transcript_under_an_unknown_name_is_not_lost_silently(tmp_path):
    (problem,) = read(write(tmp_path / "m.csv", "audio,Satz\na.wav,das ist ein Satz\n"))
    assert "if 'satz' is the transcript" in problem.message


@pytest.mark.parametrize("name", [None, "folder"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_hugging_face_metadata_gives_transcripts_and_splits(tmp_path, kind, name):
    for split in ("train", "test"):
        write(tmp_path / split / "0.wav", wav())
        rows, table = [{"file_name": "0.wav", "text": split}], tmp_path / split / f"metadata.{kind}"
        texts = {"csv": f"file_name,text\n0.wav,{split}\n", "jsonl": json_lines(rows)}
        write(table, texts[kind]) if kind in texts else write_parquet(table, rows)
    assert [(x.id, x.text, x.split) for x in read(tmp_path, name)] == [
        ("test/0.wav", "test", "test"),
        ("train/0.wav", "train", "train"),
    ]


def test_parquet_rows_give_their_own_audio_in_any_order(tmp_path):
    rows = [
        {"id": n // 2, "audio": {"bytes": wav(n / 1000, 0.01), "path": None}, "start": 9.0}
        for n in range(1, 301)
    ]
    items = read(write_parquet(tmp_path / "a.parquet", rows, row_group_size=170))
    for number in [*range(300), *np.random.default_rng(0).permutation(300)[:40]]:
        audio = fetched(items[number].audio)
        assert audio.content == rows[number]["audio"]["bytes"] and not items[number].span


def test_parquet_takes_samples_and_plain_bytes_and_goes_past_a_broken_file(tmp_path):
    samples = {"array": [0.25] * 800, "sampling_rate": 8000}
    write_parquet(tmp_path / "c/a.parquet", [{"audio": samples}])
    whole = write_parquet(tmp_path / "c/c.parquet", [{"wav": wav(0.5)}])
    write(tmp_path / "c/b.parquet", whole.read_bytes()[:-30])
    named = {"bytes": None, "path": write(tmp_path / "c/x.wav", wav(0.7)).name}
    write_parquet(tmp_path / "c/d.parquet", [{"audio": named}, {"audio": None}])
    found = stored(tmp_path / "c", tmp_path / "d")
    assert found == [("a/0", 0.1, 0.25), ("c/0", 0.1, 0.5), ("x.wav", 0.1, 0.7)]
    broken, empty = (tmp_path / "d/skipped.txt").read_text().splitlines()
    assert "b.parquet: is no whole Parquet" in broken and "row 2: holds no audio" in empty


def test_webdataset_pairs_wav_with_txt(tmp_path):
    members = {"./0.wav": wav(), "./0.txt": "one\n", "1.flac": wav(), "2.txt": "lost"}
    members |= {"v1.0.wav": wav(), "v1.0.txt": "two", "v1.1.wav": wav(), "v1.1.txt": "three"}
    write_tar(tmp_path / "a.tar", members)
    write(tmp_path / "b.tar", "junk")
    write_tar(tmp_path / "c.tar", {"0.wav": wav(), "0.transcript.txt": "four", "0.spk": "Bo"})
    first, bare, lost, two, three, junk, last = read(tmp_path)
    assert [(x.id, x.text) for x in (first, bare, two, three, last)] == [
        *[("a/0", "one"), ("1", ""), ("v1.0", "two"), ("v1.1", "three"), ("c/0", "four")]
    ]
    assert last.speaker == "bo" and "a.tar:2: needs both" in lost.message
    assert "b.tar: is no whole, uncompressed tar" in junk.message


def test_vctk_gives_each_utterance_once(tmp_path):
    for name in ("p225_001_mic1", "p225_001_mic2", "p280_001_mic1", "p315_001_mic2"):
        write(tmp_path / f"wav48_silence_trimmed/{name[:4]}/{name}.flac", wav())
    write(tmp_path / "wav48_silence_trimmed/log.txt", "trimmed")
    write(tmp_path / "speaker-info.txt", "ID AGE")
    for speaker in ("p225", "p280"):
        write(tmp_path / f"txt/{speaker}/{speaker}_001.txt", "Please call.\n")
    assert said(read(tmp_path)) == [
        ("p225", "Please call."),
        ("p280", "Please call."),
        ("p315", ""),
    ]
    for subset, microphones in ((None, "112"), ("mic2", "212")):
        assert "".join(x.location.stem[-1] for x in read(tmp_path, subset=subset)) == microphones


def test_a_folder_reads_lab_files_and_drops_no_audio_without_a_word(tmp_path):
    for name in ("a.wav", "b.mp4", "c.mov", "d.amr", "e.voc", "f", "g.wav", "h.wav"):
        write(tmp_path / "ann" / name, wav())
    for name in ("README", "a.npy", "cover.jpg", "notes.xyz", "a.lab"):
        write(tmp_path / "ann" / name, wav() if "p" in name else "go on")
    write(tmp_path / "ann/g.lab", "0 2500000 sil\n2500000 3000000 g\n")
    (tmp_path / "ann/h.txt").symlink_to("nowhere")
    *good, timed, dangling = read(tmp_path, "folder")
    assert [x.location.stem for x in good] == list("abcdef") and good[0].text == "go on"
    assert "g.lab: holds timed labels" in timed.message and "h.txt: no such" in dangling.message


def text_grid(**tiers):
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        0,
        9,
        "<exists>",
        len(tiers),
    ]
    for name, intervals in tiers.items():
        lines += ['"IntervalTier"', f'"{name}"', 0, 9, len(intervals)]
        lines += itertools.chain(*((a, b, f'"{text}"') for text, a, b in intervals))
    return "".join(f"{line}\n" for line in lines)


def test_mfa_takes_utterances_or_word_times_from_a_textgrid(tmp_path):
    write(tmp_path / "a.TextGrid", text_grid(Ann=[("go on", 0, 1)], Bo=[("", 0, 1), ("no", 1, 2)]))
    write(tmp_path / "b.TextGrid", text_grid(words=[("go", 0.5, 1)], phones=[("g", 0.5, 1)]))
    for name in "ab":
        write(tmp_path / f"{name}.wav", wav())
    ann, bo, timed = read(tmp_path)
    assert said([ann, bo]) == [("ann", "go on"), ("bo", "no")] and bo.span == [1, 2]
    assert [(word.text, word.start) for word in timed.words] == [("go", 0.5)]


@pytest.mark.parametrize(
    ("line", "seconds", "level"),
    [
        ({"audio_filepath": "r.wav", "duration": 3.0}, 3, 0.2),
        ({"audio": "r.wav", "start": 3, "end": 4}, 1, 0.4),
        ({"audio": "r.wav", "offset": 1, "duration": 1}, 1, 0.2),
        ({"audio": "r.wav", "start_time": "0:04,0"}, 1, 0.5),
        ({"audio": "r.wav", "start_ms": 2000, "end_ms": 3000}, 1, 0.3),
        ({"audio": "r.wav", "end": 1}, 1, 0.1),
        ({"audio": "r.wav", "duration": 3.0}, 3, 0.2),
        ({"audio": "r.wav", "duration": 4.6}, 5, 0.3),
        ({"audio": "r.wav", "duration": 5000}, 5, 0.3),
    ],
)
def test_a_line_gives_the_part_of_the_recording_that_it_names(tmp_path, line, seconds, level):
    soundfile.write(tmp_path / "r.wav", np.repeat([0.1, 0.2, 0.3, 0.4, 0.5], 24000), 24000)
    manifest = write(tmp_path / "m.json", json.dumps(line | {"text": "go"}))
    assert stored(manifest, tmp_path / "d")[0][1:] == (seconds, level)


def test_a_kaldi_segment_may_name_its_channel(tmp_path):
    soundfile.write(tmp_path / "r.wav", np.full((24000, 2), [0.1, 0.3]), 24000)
    write(tmp_path / "wav.scp", "r r.wav\n")
    write(tmp_path / "segments", "u1 r 0.0 1.0 0\nu2 r 0.0 1.0 1\nu3 r 0,5 1,0 B\n")
    assert stored(tmp_path, tmp_path / "d") == [("u1", 1, 0.1), ("u2", 1, 0.3), ("u3", 0.5, 0.3)]


@pytest.mark.parametrize("start", [0, 10])
def test_untimed_words_among_timed_ones_fill_the_gaps(tmp_path, start):
    times = [None, (0.5, 0.75), None, (1.25, 1.5), None]
    words = [
        {"word": word} | ({"start": start + x[0], "end": start + x[1], "score": 0.9} if x else {})
        for word, x in zip(["so", "in", "may", "we", "won"], times, strict=True)
    ]
    line = {"audio": "r.wav", "text": " so in may we won", "start": start, "words": words}
    write(tmp_path / "r.wav", wav(seconds=start + 2))
    manifest = write(tmp_path / "m.jsonl", json.dumps(line))
    (label,) = prepare(manifest, None, tmp_path / "d", 0, None)["train"].labels
    assert [word.start for word in label.words] == [0, 0.5, 0.75, 1.25, 1.5]
    assert (label.words[-1].end, label.guessed) == (2, (0, 2, 4))


def test_two_manifests_may_list_the_same_relative_path(tmp_path):
    line = json_lines([{"audio": "wavs/0.wav", "text": ""}])
    manifests = [write(tmp_path / name / "m.jsonl", line) for name in ("a/x", "b/x", "c")]
    for level, manifest in zip((0.1, 0.2, 0.3), manifests, strict=True):
        write(manifest.parent / "wavs/0.wav", wav(level))
    assert stored(manifests, tmp_path / "d") == [
        ("x/wavs/0.wav", 0.1, 0.1),
        ("b/x/m.jsonl/wavs/0.wav", 0.1, 0.2),
        ("c/wavs/0.wav", 0.1, 0.3),
    ]
    assert len({item.speaker for item in read(manifests)}) == 3


def test_a_name_is_found_however_its_accents_are_stored(tmp_path):
    path = write(tmp_path / "wavs/Zoe\u0308.wav", wav())
    (item,) = read(write(tmp_path / "m.csv", "audio,text\nwavs\\Zo\u00eb.wav,go"))
    assert item.location == path


def test_a_missing_file_is_not_taken_from_the_corpus_above(tmp_path):
    write(tmp_path / "wavs/0.wav", wav())
    write(tmp_path / "b/wavs/1.wav", wav())
    (item,) = read(write(tmp_path / "b/m.json", json.dumps({"audio_filepath": "wavs/0.wav"})))
    assert item.location == tmp_path / "b/wavs/0.wav"
