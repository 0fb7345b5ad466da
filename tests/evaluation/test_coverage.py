"""A score covers the data that it says it covers, and stored work is reused only for its inputs."""

import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest

from tests.cli.tiny_experiment import random_model
from tests.cyclecodec import toys
from unistream_jax.audio.files import write_audio
from unistream_jax.cli.main import main
from unistream_jax.corpus.readers.split_names import chance
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.data.shards import DataSet
from unistream_jax.data.utterance import Utterance
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics, report, tts
from unistream_jax.evaluation.asr import evaluate_asr
from unistream_jax.evaluation.codec import evaluate_codec
from unistream_jax.evaluation.conversion import evaluate_conversion
from unistream_jax.evaluation.models import EvaluationModels, HumRecognizer, fingerprint_of
from unistream_jax.evaluation.protocols import EDITS, PROTOCOLS
from unistream_jax.evaluation.result import Result, read_result
from unistream_jax.evaluation.result_folder import FORMAT, checksum, model_fingerprints
from unistream_jax.evaluation.selection import scored_split
from unistream_jax.evaluation.tts import evaluate_tts
from unistream_jax.evaluation.tts_cases import Case, cases_of_list, cases_of_split
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.resume import Journal, digest
from unistream_jax.unistream.session import StreamingModel

pytestmark = pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")
HUMS = list(hum_corpus(80, 0))
MODELS = ("--judge", "hums", "--speakers", "none", "--quality", "none")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    random_model().save(folder / "model")
    store_utterances(HUMS[:4], folder / "data")
    return folder


@pytest.fixture(autouse=True)
def _without_charts_and_timing(monkeypatch):
    monkeypatch.setattr(report, "sections", lambda *_: [])
    monkeypatch.setattr(tts, "timings", lambda *_: {})


@pytest.fixture
def evaluate(capsys):
    def run(*arguments):
        """The result, or else the error."""
        capsys.readouterr()
        status, (out, err) = main(["eval", *map(str, arguments), "--json"]), capsys.readouterr()
        return err.splitlines()[-1] if status else json.loads(out)

    return run


def test_a_test_set_that_was_prepared_on_its_own_is_scored_whole(given, tmp_path, evaluate):
    lines = []
    for hum in HUMS:
        write_audio(tmp_path / f"{hum.id}.wav", hum.audio[:6000])
        lines.append(json.dumps({"audio_filepath": f"{hum.id}.wav", "text": hum.text}))
    (tmp_path / "m.json").write_text("\n".join(lines))
    prepare = f"prepare {tmp_path}/m.json --format nemo --no-align --out {tmp_path}/data"
    assert main(prepare.split()) == 0
    result = evaluate("asr", "--model", given / "model", "--data", tmp_path / "data")
    assert result["utterances"] == len({item["id"] for item in result["items"]}) == 80
    assert sorted(item["text"] for item in result["items"]) == sorted(hum.text for hum in HUMS)


def stored(folder, split_of, hums=HUMS[:40]):
    return store_utterances([replace(hum, split=split_of(hum)) for hum in hums], folder)


def test_a_stored_test_set_is_scored_whole_and_training_data_never_is(tmp_path):
    data = stored(tmp_path / "data", lambda x: "validation" if chance(x.id) < 0.2 else "train")
    (model := tmp_path / "work/asr/model").mkdir(parents=True)
    assert scored_split(data, None, model).name == "validation"  # Nothing rules training out.
    (model.parent / "stage.json").write_text("{}")
    whole, by_id = scored_split(data, None, model), {hum.id: hum for hum in HUMS}
    assert len(whole) == 40 > len(data["validation"])
    for n, label in enumerate(whole.labels):
        np.testing.assert_allclose(whole.audio(n), by_id[label.id].audio, atol=1e-4)

    settings = {"latents.data": f"the data set {data.fingerprint[:16]}"}
    (model.parent / "stage.json").write_text(json.dumps(settings))
    assert scored_split(data, None, model).name == "validation"
    assert len(scored_split(data, "all", model)) == 40
    in_a_stage = DataSet(shutil.copytree(data.folder, model.parent / "data"))
    assert scored_split(in_a_stage).name == "validation"


@pytest.mark.parametrize(
    ("splits", "scored"),
    [
        ("train validation", "validation"),  # The corpus's own.
        ("train validation test", "validation"),
        ("train test", "test"),
        ("train test-clean test-other", None),
    ],
)
def test_a_corpus_that_names_its_splits_is_scored_on_a_held_out_one(splits, scored, tmp_path):
    names = splits.split()
    data = stored(tmp_path, lambda hum: names[int(hum.id[-2:]) % len(names)])
    if scored:
        assert scored_split(data).name == scored
    else:
        with pytest.raises(UserError, match="choose a --split"):
            scored_split(data)


def test_utterances_that_no_score_covers_are_counted(given, tmp_path, evaluate):
    data = store_utterances([*HUMS[:2], Utterance("bare", HUMS[2].audio, "low")], tmp_path)
    (data.folder / "skipped.txt").write_text("a.wav: no such file\nb.wav: no such file\n")
    result = evaluate("asr", "--model", given / "model", "--data", tmp_path)
    assert result["left_out"] == {"without a transcript": 1, "in skipped.txt": 2}


@pytest.mark.parametrize("seed", range(8))
def test_a_target_is_never_its_own_voice_prompt(seed, tmp_path):
    rng = np.random.default_rng(seed)
    picks = rng.integers(5, size=seed + 1)  # Some recordings are listed twice.
    hums = [replace(HUMS[x], id=str(n), speaker=f"s{x % 3}") for n, x in enumerate(picks)]
    silent = Utterance("silent", 0 * HUMS[9].audio, "s0", "", ())
    cases = cases_of_split(store_utterances([*hums, silent], tmp_path)["train"], seed=seed)
    assert [case.id for case in cases] == [hum.id for hum in hums]
    for case in cases:
        assert bool(case.voice) == (len(set(picks)) > 1) and case.prompt != "silent"
        if case.voice:
            assert not np.array_equal(case.voice(), case.recording())
            others = {x for x in picks if x % 3 == picks[int(case.id)] % 3}
            assert (hums[int(case.prompt)].speaker == case.speaker) == (len(others) > 1)


def test_a_list_whose_prompt_is_the_recording_is_refused(tmp_path):
    for name in ("p.wav", "copy.wav"):
        write_audio(tmp_path / name, HUMS[0].audio)
    (tmp_path / "meta.lst").write_text("a|do|p.wav|do|copy.wav")
    with pytest.raises(UserError, match="'a' has its own recording"):
        cases_of_list(tmp_path / "meta.lst")


def stoi_run(*scores):
    return Result({"task": "codec"}, [{"id": str(n), "stoi": x} for n, x in enumerate(scores)], {})


def test_unscored_clips_change_no_interval_and_no_difference():
    assert stoi_run(0.927, None, None)["intervals"]["stoi"] == [0.927, 0.927]
    some = 0.9, 0.95, 0.8, 0.85
    assert stoi_run(*some, None, None)["intervals"] == stoi_run(*some)["intervals"]
    assert stoi_run(0.99, 0.8)["intervals"]["stoi"][1] == 1
    difference = metrics.estimates([stoi_run(0.9, 0.8, None)], [stoi_run(0.9, 0.8, 0.1)])["stoi"]
    assert (difference.low, difference.value, difference.high) == (0, 0, 0)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("language", "said", "heard", "words"),
    [
        ("ja", "今日はとても良い天気ですね。", "今日はとても悪い天気ですね", 13),
        ("ja", "かぎがある", "かきがある", 5),
        ("th", "ไปตลาด", "ไปตลาก", 6),
        ("hi", "वह किताब है।", "वह कुताब है", 3),
    ],
)
def test_one_wrong_character_is_one_error_in_any_script(protocol, language, said, heard, words):
    for tag in (language, ""):
        errors = PROTOCOLS[protocol].errors(said, heard, tag)
        assert (errors["word_errors"], errors["words"]) == (1, words)


@pytest.mark.parametrize(
    ("texts", "language"),
    [
        (["今日はとても良い天気ですね。", "東京駅まで行きます。"], "ja"),
        (["今天天气很好。", "我们去北京。"], "zh"),
        (["Bonjour tout le monde.", "Nous allons au marché avec les enfants."], "fr"),
        (["Get the trust fund to the bank early.", "The stained glass is old."], "en"),
        (["do re mi", "fa re"], "en"),
    ],
)
def test_a_lists_language_is_that_of_its_text(texts, language, tmp_path):
    (path := tmp_path / "meta.lst").write_text("\n".join(f"{n}|{x}" for n, x in enumerate(texts)))
    assert {case.language for case in cases_of_list(path)} == {language}
    assert {case.language for case in cases_of_list(path, language="DE")} == {"de"}


def test_a_list_that_does_not_tell_its_language_needs_the_option(tmp_path):
    (path := tmp_path / "meta.lst").write_text("a|Ça va?")
    with pytest.raises(UserError, match="--language"):
        cases_of_list(path)


def test_outputs_are_found_for_ids_that_hold_a_slash(tmp_path):
    places = {
        "ann/001": "ann/001.wav",
        "bo/001": "bo%2F001.wav",
        "wavs/2.flac": "wavs/2.wav",
        "/data/3.wav": "data/3.wav",
        "../outside": "../outside.wav",
    }
    for name, hum in zip(places.values(), HUMS, strict=False):
        write_audio(tmp_path / "outputs" / name, hum.audio)
    cases = [Case(name, hum.text) for name, hum in zip(places, HUMS, strict=False)]
    result = evaluate_tts(tmp_path / "outputs", cases, EvaluationModels("hums", "none", "none"))
    assert [item["heard"] for item in result["items"]] == [*(x.text for x in HUMS[:4]), ""]
    with pytest.raises(UserError, match="holds none of the outputs"):
        evaluate_tts(tmp_path, cases[:4], EvaluationModels("hums", "none", "none"))


def scores_of(task, seed, split, folder):
    panel = EvaluationModels("hums", "none", "none")
    if task == "asr":
        return evaluate_asr(StreamingModel(random_model(seed)), split, folder=folder)["items"]
    if task == "tts":
        model = StreamingModel(random_model(seed))
        result = evaluate_tts(model, cases_of_split(split), panel, folder=folder)
        return [result.clips(n)[0].samples.tolist() for n in range(len(split))]
    codec = Codec(toys.folder(toys.MEL, seed))
    if task == "codec":
        level = {"level": lambda _, made: float(made.std())}
        return evaluate_codec(codec, split, level, panel, folder=folder)["items"]
    panel = EvaluationModels("hums", Loudness(), "none")
    return evaluate_conversion(codec, split, panel, folder=folder)["items"]


class Loudness:
    name = "loudness"

    def embed(self, samples):
        return np.array([samples.std()], float)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["asr", "tts", "codec", "conversion"])
def test_a_folder_in_python_never_answers_for_another_model_or_data(task, tmp_path):
    one = store_utterances(HUMS[:2], tmp_path / "one")["train"]
    renamed = [replace(new, id=old.id) for old, new in zip(HUMS, HUMS[4:6], strict=False)]
    other = store_utterances(renamed, tmp_path / "other")["train"]
    runs = [(0, one), (1, one), (1, other)]
    fresh = [scores_of(task, *run, None) for run in runs]
    assert fresh[0] != fresh[1] != fresh[2]
    for n in (0, 1, 2, 0):
        assert scores_of(task, *runs[n], tmp_path / "folder") == fresh[n]


def test_speech_is_not_reused_once_its_voice_prompt_is_replaced(given, tmp_path, evaluate):
    (tmp_path / "meta.lst").write_text("a|mi|p.wav|do re")
    write_audio(tmp_path / "p.wav", HUMS[0].audio)
    command = "tts", "--model", given / "model", "--data", tmp_path / "meta.lst", *MODELS, "--out"
    evaluate(*command, tmp_path / "o")
    before = (tmp_path / "o/audio/a.wav").read_bytes()
    write_audio(tmp_path / "p.wav", HUMS[1].audio)
    assert "another voice prompt" in evaluate(*command, tmp_path / "o")
    (tmp_path / "o/result.json").unlink()  # As after an interrupt.
    for folder in ("o", "fresh"):
        evaluate(*command, tmp_path / folder)
    after = (tmp_path / "o/audio/a.wav").read_bytes()
    assert before != after == (tmp_path / "fresh/audio/a.wav").read_bytes()


def test_other_settings_never_overwrite_a_result(given, tmp_path, evaluate):
    command = "asr", "--model", given / "model", "--data", given / "data", "--out", tmp_path
    first = evaluate(*command)
    assert "another number of utterances (--limit)" in evaluate(*command, "--limit", 2)
    assert "another protocol" in evaluate(*command, "--protocol", "whisper")
    assert read_result(tmp_path) == first == evaluate(*command)
    assert not list(tmp_path.glob("result-*"))


def test_another_asr_model_reuses_the_speech_and_keeps_the_earlier_result(
    given, tmp_path, evaluate, monkeypatch
):
    command = "tts", "--model", given / "model", "--data", given / "data", "--out", tmp_path
    first = evaluate(*command, "--judge", "none", *MODELS[2:])
    monkeypatch.setattr(StreamingModel, "synthesize_all", None)
    assert evaluate(*command, *MODELS) == read_result(tmp_path) != first
    assert read_result(tmp_path / "result-1.json") == first
    assert (tmp_path / "report-1.html").exists()


def test_an_evaluation_model_in_a_folder_is_known_by_its_files(tmp_path):
    (model := HumRecognizer()).name = str(tmp_path)
    found = set()
    for text in ("{}", "{ }"):
        (tmp_path / "config.json").write_text(text)
        found.add(fingerprint_of(model))
    assert len(found) == 2


@pytest.mark.parametrize("seed", range(20))
def test_a_zeroed_stretch_in_a_journal_costs_only_its_own_lines(seed, tmp_path):
    keys, asked = [f"key {n}" for n in range(20)], []

    def compute(todo):
        asked.append(todo)
        return ({"heard": f"é {n}"} for n in todo)

    expected = Journal(tmp_path, "x").complete(keys, compute)
    (file,) = (tmp_path / "journal").iterdir()
    content = bytearray(file.read_bytes())
    start = [0, len(content) - 50, *np.random.default_rng(0).integers(len(content) - 50, size=18)][
        seed
    ]
    content[start : start + 50] = bytes(50)
    file.write_bytes(content)
    for _ in range(2):
        assert Journal(tmp_path, "x").complete(keys, compute) == expected
    assert len(asked) == 2 and len(asked[1]) <= 4


def test_a_version_1_folder_resumes_for_its_own_model_only(given, tmp_path, evaluate):
    (old := tmp_path / "old/journal").mkdir(parents=True)
    header = {
        "format": "unistream evaluation",
        "version": 1,
        "command": "EvalAsr",
        "split": "train",
    }
    header |= {"model": checksum(given / "model"), "data": DataSet(given / "data").fingerprint}
    (old.parent / "evaluation.json").write_text(json.dumps(header))
    assert digest(None) == "74234e98afe7"
    line = [HUMS[0].id, [[["stored", 0.0, 0.1, 0.2, 0.9]], 0]]
    (old / "listen-74234e98afe7.jsonl").write_text(json.dumps(line) + "\n")
    random_model(1).save(tmp_path / "other")
    options = "--data", given / "data", "--out", old.parent
    for _ in range(2):
        assert "another model" in evaluate("asr", "--model", tmp_path / "other", *options)
        result = evaluate("asr", "--model", given / "model", *options)
        assert result["utterances"] == 4 and result["items"][0]["heard"] == "stored"


@pytest.mark.parametrize("seed", [0, 1])
def test_a_version_2_folder_knows_its_own_model_by_the_earlier_fingerprint(seed, tmp_path):
    toys.folder(toys.MEL, seed).save(model := tmp_path / "codec")
    header = {"format": "unistream model", "version": 2, "cyclecodec": asdict(toys.MEL)}
    (model / "config.json").write_text(json.dumps(header))
    FORMAT.write_header(tmp_path, recorded := {"model": "2562f9b7a8fad80c"})
    assert (model_fingerprints(Codec.load(model), tmp_path) == recorded) == (seed == 0)


@pytest.mark.parametrize("task", ["codec", "conversion"])
def test_a_journal_without_edit_counts_resumes_and_gains_them(task, given, tmp_path, evaluate):
    toys.folder(toys.MEL).save(tmp_path / "codec")
    command = task, "--model", tmp_path / "codec", "--data", given / "data", *MODELS[:4]
    command += "--out", tmp_path / "o", *["--scores"] * (task == "codec")
    evaluate(*command)
    (file,) = (tmp_path / "o/journal").iterdir()
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for _, item in lines:
        for output in (item, item["source"], *item.get("rounds", ())):
            output |= {"text": "do re", "heard": "mi re fa", "word_errors": 2, "words": 2}
    file.write_text("\n".join(map(json.dumps, lines)))
    result = evaluate(*command)
    assert [result[name] for name in ("wer", "source_wer", *EDITS)] == [100, 100, 4, 0, 4]
