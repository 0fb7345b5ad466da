import json
import re

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.cli.main import main
from unistream_jax.corpus.readers.public_corpora import read_seed_list
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.protocols import EDITS, PROTOCOLS
from unistream_jax.evaluation.report import marked_errors, sections
from unistream_jax.evaluation.result import Result
from unistream_jax.resume import Journal
from unistream_jax.unistream.probe import matched_similarity


@pytest.mark.parametrize(
    ("pairs", "plain", "whisper", "seed"),
    [
        # One of 3 words, and one of 1: 2 of 4 in all, but a mean of 1/3 and 1.
        ([("a b c", "a x c"), ("d", "e")], 50, 50, 66.667),
        ([("Twelve, sir!", "12 sir")], 50, 0, 50),
        ([("a well-known man", "a well known man")], 0, 0, 66.667),
        ([("It\u2019s here", "it's here")], 0, 33.333, 50),
        ([("one day", "")], 100, 100, 100),
        ([("", "")], 0, 0, 0),
        ([("", "hello")], 100, 0, 100),
        ([("", "hello there"), ("good day", "good day")], 100, 0, 100),
        ([("um", "hello"), ("good day", "good day")], 33.333, 0, 50),
    ],
)
def test_wer_worked_out_by_hand(pairs, plain, whisper, seed):
    found = [
        metrics.scores([rules.errors(*pair) for pair in pairs], name)["wer"]
        for name, rules in PROTOCOLS.items()
    ]
    assert found == [plain, whisper, seed]


def test_chinese_is_scored_by_character_in_one_script():
    pytest.importorskip("opencc")
    for name in ("whisper", "seed-tts"):
        errors = PROTOCOLS[name].errors("中国语言。", "中國 文言", "zh")
        assert (errors["word_errors"], errors["words"], errors["characters"]) == (1, 4, 4)


WORDS = st.lists(st.sampled_from(["ab", "b", "cab"]), min_size=1, max_size=9).map(" ".join)


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4))
def test_corpus_rates_equal_jiwers(pairs):
    found = metrics.scores([PROTOCOLS["plain"].errors(*p) for p in pairs])
    texts = [*map(list, zip(*pairs, strict=True))]
    assert [found["wer"], found["cer"]] == pytest.approx(
        [100 * jiwer.wer(*texts), 100 * jiwer.cer(*texts)], abs=1e-3
    )


@pytest.mark.parametrize(
    ("reference", "hypothesis", "edits"),
    [
        ("a b c d e", "x b d e f g", (1, 1, 2)),
        ("a b", "", (0, 2, 0)),
        ("", "a b", (0, 0, 2)),
        ("A, b!", "a b", (0, 0, 0)),
    ],
)
def test_substitutions_deletions_and_insertions(reference, hypothesis, edits):
    errors = PROTOCOLS["plain"].errors(reference, hypothesis)
    assert tuple(errors[name] for name in EDITS) == edits and errors["word_errors"] == sum(edits)
    result = Result({"task": "asr"}, [{"id": name, **errors} for name in "xy"], {})
    assert [result[name] for name in EDITS] == [2 * count for count in edits]


def test_every_printed_figure_has_a_unit_and_a_cell_of_its_own():
    texts = {"text": "a b c", "heard": "a x", "language": "en"}
    scores = {"similarity": 0.5, "utmos": 3.0, "stoi": 0.9, "pesq": 2.0, "voicing_f1": 0.8}
    item = texts | scores | PROTOCOLS["plain"].errors("a b c", "a x")
    item |= {"delay_seconds": 0.4, "timed_words": 1}
    settings = {"task": "tts", "protocol": "plain", "judge": "hums", "sampling": {"steps": 2}}
    more = {
        "real_time_factor": 0.1,
        "paced": {"words_per_second": 30, "first_packet_ms": 80.0},
        "acceptance_by_head": [0.5, 0.25],
        "left_out": {"without a transcript": 2},
        "unavailable": {"utmos": "needs torch"},
        "rounds": [{"wer": 1.0, "unscored": 0}, {"wer": 2.0}],
    }
    result = Result(settings, [item | {"id": name} for name in "xy"], more)
    (_, settings), (_, figures), rounds = result.tables()
    assert ["ASR model", "hums"] in settings and ["sampling: steps", "2"] in settings
    assert ["wer", "66.67", "%", "66.67", "66.67"] in figures
    assert ["acceptance_by_head: 2", "0.25", "0 to 1", "", ""] in figures
    for name, value, unit, *ends in figures:
        assert unit and all(np.isfinite(float(x)) for x in (value, *filter(None, ends))), name
    header = ["round", "wer (%)", "unscored (utterances)"]
    assert rounds == (header, [["1", "1.0", "0"], ["2", "2.0", ""]])
    assert re.search(r"^deletions +2 +words$", repr(result), re.MULTILINE)
    page = "".join(sections(result))
    assert "<td>deletions</td><td>2</td><td>words</td>" in page
    assert "<th>deletions (words)</th>" in page and "()</th>" not in page


@pytest.mark.parametrize(
    ("heard", "words"), [("a b c", 0), ("a b c c c c", 3), ("a x y z b c", 0), ("a b x y z", 2)]
)
def test_running_on_counts_only_words_past_the_end(heard, words):
    assert PROTOCOLS["plain"].errors("a b c", heard)["run_on"] == words


@pytest.mark.parametrize("speakers", [12])
def test_the_interval_covers_the_truth_95_times_in_100(speakers, monkeypatch):
    monkeypatch.setattr(metrics, "DRAWS", 400)
    rng, groups, covered = np.random.default_rng(0), np.repeat(range(speakers), 8), []
    for _ in range(400):
        words, rates = rng.integers(5, 30, len(groups)), rng.uniform(0.05, 0.25, speakers)[groups]
        errors = rng.binomial(words, rates).astype(float)
        spread = metrics.deviations(errors, words, groups)
        low, high = metrics.interval(metrics.ratio(errors, words), spread)
        covered.append(low <= 0.15 <= high)
    assert 0.92 <= np.mean(covered) <= 0.975


def run(errors, **settings):
    items = [
        {"id": str(n), "speaker": f"s{n % 10}", "word_errors": int(count), "words": 20}
        for n, count in enumerate(errors)
    ]
    return Result({"task": "asr", "protocol": "plain"} | settings, items, {})


def test_pairing_shows_a_difference_that_the_two_intervals_hide(tmp_path, capsys):
    hard = np.tile(np.arange(10), 6)
    worse, better = run(hard + (np.arange(60) % 3 == 0)), run(hard)
    assert worse["intervals"]["wer"][0] < better["wer"] and better["resampled"] == "speakers"
    for name, result in {
        "a": worse,
        "b": better,
        "c": run(hard[1:]),
        "d": run(hard, protocol="whisper"),
    }.items():
        (tmp_path / name).write_text(result.to_json())
    command = ["eval", "compare", "--json", "--candidate", f"{tmp_path}/a", "--baseline"]
    assert main([*command, f"{tmp_path}/b"]) == 0
    difference = json.loads(capsys.readouterr().out)["wer"]
    assert difference["low"] == pytest.approx(100 / 60) == difference["high"]
    assert main([x for x in command if x != "--json"] + [f"{tmp_path}/b"]) == 0
    assert capsys.readouterr().out.split()[-7:] == [
        "wer",
        "1.67",
        "%",
        "points",
        "1.67",
        "1.67",
        "yes",
    ]
    for other, cause in (("c", "different utterances"), ("d", "differ in their protocol")):
        assert main([*command, f"{tmp_path}/{other}"]) == 1 and cause in capsys.readouterr().err
    seeds = metrics.estimates([run(hard + shift) for shift in (0, 1, 2)], [better])["wer"]
    assert seeds.value == pytest.approx(5) and seeds.low < 0


def test_matched_similarity_sees_content_and_not_offsets():
    rng = np.random.default_rng(0)
    one, unrelated = (list(rng.normal(size=(30, 5, 2, 64))) for _ in range(2))
    same = matched_similarity(one, [3 * x + 50 for x in one]).sum(axis=0) / 150
    other = matched_similarity([x + 50 for x in one], [x + 50 for x in unrelated]).sum(axis=0) / 150
    np.testing.assert_allclose([same, other], [[1, 1], [0, 0]], atol=0.04)


def test_a_journal_resumes_past_a_torn_line_and_only_for_the_same_settings(tmp_path):
    asked = []

    def compute(todo):
        asked.append(todo)
        return (2 * n for n in todo)

    def complete(settings, keys):
        return Journal(tmp_path, "x", settings).complete(keys, compute)

    complete(1, "abc")
    (file,) = (tmp_path / "journal").iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    assert complete(1, "abcd") == complete(2, "abcd")
    assert complete(1, "abcd") == [0, 2, 4, 6]
    assert asked == [[0, 1, 2], [2, 3], [0, 1, 2, 3]]


def test_a_seed_list_has_four_forms(tmp_path):
    path = tmp_path / "meta.lst"
    path.write_text('\ufeffa|Hi.|p q.wav|"Yes"\r\n\r\nb|No|p.wav\r\nc|Go\r\nd|Hi|p.wav|So|t.wav')
    assert [
        (x.text, x.prompt and x.prompt.name, bool(x.recording)) for x in read_seed_list(path)
    ] == [
        ('"Yes"', "p q.wav", False),
        ("No", "p.wav", False),
        ("Go", None, False),
        ("So", "p.wav", True),
    ]
    path.write_text("a|x\na|y")
    with pytest.raises(UserError, match=r"meta\.lst:2: the id 'a'"):
        read_seed_list(path)


def test_marked_errors_stay_text():
    marked = marked_errors(["<b>", "a", "b"], ["<b>", "<script>", "b", "c"])
    assert marked == "&lt;b&gt; <del>a</del> <ins>&lt;script&gt;</ins> b <ins>c</ins>"
