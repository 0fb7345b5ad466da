"""`unistream eval` on the smoke model."""

import json

import numpy as np
import pytest

from unistream_jax.audio.files import write_audio
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import hum_words
from unistream_jax.unistream.session import StreamingModel


@pytest.fixture
def evaluate(smoke, capsys):
    def run(command, *more):
        places = {
            "model": smoke / "export/unistream",
            "data": smoke / "corpus/data",
            "smoke": smoke,
        }
        assert main(["eval", *command.format(**places).split(), *map(str, more), "--json"]) == 0
        out, err = capsys.readouterr()
        return json.loads(out), err

    return run


def test_asr_resumes_and_refuses_another_models_folder(
    evaluate, smoke, tmp_path, monkeypatch, capsys
):
    command = "asr --model {model} --data {data} --out"
    first, _ = evaluate(command, tmp_path / "o")
    assert first["protocol"] == "plain" and first["intervals"]["wer"][1] >= first["wer"]
    assert "<audio" in (tmp_path / "o/report.html").read_text()
    monkeypatch.setattr(StreamingModel, "transcribe_all", None)
    assert evaluate(command, tmp_path / "o")[0] == first
    other = f"eval asr --model {smoke}/asr/model --data {smoke}/corpus/data --out {tmp_path}/o"
    assert main(other.split()) == 1 and "with another model" in capsys.readouterr().err


def test_tts_on_a_list_counts_what_is_missing_and_goes_on_without_a_speaker_model(
    evaluate, tmp_path
):
    write_audio(
        tmp_path / "p.wav", hum_words("x", ["mi", "do"], "low", np.random.default_rng(0)).audio
    )
    texts = ["do re mi", "Fa, re!", "<script>", "re fa do"]
    lines = (f"u{n}|mi do|p.wav|{text}" for n, text in enumerate(texts))
    (tmp_path / "meta.lst").write_text("\n".join(lines))
    options = (
        "--data",
        tmp_path / "meta.lst",
        "--out",
        tmp_path / "o",
        "--speakers",
        tmp_path / "lost",
    )
    result, said = evaluate("tts --model {model} --judge self --quality none", *options)
    assert (
        f"warning: {tmp_path}/lost and its figures are left out" in said
        and "similarity" not in result
    )
    assert (result["protocol"], result["seed"], result["missing"]) == ("seed-tts", 0, 1)
    assert 25 <= result["wer"] < 55 and result["first_packet_ms"] > 0
    assert "<script" not in (tmp_path / "o/report.html").read_text()

    (tmp_path / "o/audio/u0.wav").unlink()
    write_audio(
        tmp_path / "o/audio/u1.wav",
        hum_words("x", ["fa", "re", "do", "mi", "do"], "low", np.random.default_rng(0)).audio,
    )
    outputs = "--outputs", tmp_path / "o/audio", "--data", tmp_path / "meta.lst"
    result, _ = evaluate("tts --judge hums --speakers none --quality none", *outputs)
    assert (result["missing"], result["run_on"], result["items"][0]["word_errors"]) == (2, 1, 3)


def test_the_tokenizer_keeps_the_words(evaluate):
    command = "codec --model {model} --data {data} --limit 6 --judge hums --speakers none --scores"
    result, _ = evaluate(command, "stoi")
    assert result["source_wer"] == 0 and result["wer"] < 30


def test_the_probe_finds_a_words_frames_alike_in_both_tasks(evaluate, tmp_path):
    command = "probe --model {model} --baseline {smoke}/tts/model --data {data} --limit 20 --out"
    result, _ = evaluate(command, tmp_path / "o")
    unified, specialist = (model["speech, across tasks"] for model in result["curves"].values())
    assert 0.3 < unified["low"][0] < unified["mean"][0] < unified["high"][0]
    assert len(result["layers"]) == 2 and unified != specialist
