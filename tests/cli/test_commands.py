import json
import os
import select
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from tests.conftest import ROOT
from unistream_jax.audio.files import pcm_bytes, read_audio
from unistream_jax.audio.resample import resample
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import hum_words

SAID = hum_words("x", ["re", "fa", "do"], "low", np.random.default_rng(1))


@pytest.fixture
def model(smoke):
    return str(smoke / "export/unistream")


@pytest.fixture
def clip(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.tile(resample(SAID.audio, 24000, 44100)[:, None], 2), 44100
    )
    return str(tmp_path / "a.wav")


def test_transcribe_keeps_a_line_per_file_past_a_bad_one(model, clip, capsys):
    assert main(["transcribe", "--model", model, clip, "lost.wav", clip]) == 1
    assert capsys.readouterr() == ("re fa do\n\nre fa do\n", "error: lost.wav: no such file\n")


def test_transcribe_reads_pcm_and_gives_word_times(model, unistream):
    pcm = pcm_bytes(resample(SAID.audio, 24000, 16000))
    result = json.loads(unistream("transcribe", "--model", model, "--json", "-", stdin=pcm).stdout)
    assert result["text"] == SAID.text
    ends = [word["end"] for word in result["words"]]
    np.testing.assert_allclose(ends, [word.end for word in SAID.words], atol=0.45)


def test_speak_streams_from_standard_input_and_equals_the_file(model, clip, tmp_path):
    speak = ["speak", "--model", model, "--voice", clip]
    assert main([*speak, "--text", "do re mi fa re", "--out", str(tmp_path / "o.wav")]) == 0
    command = [sys.executable, "-m", "unistream_jax", *speak, "--out", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cpu"}, **pipes
    ) as process:
        process.stdin.write(b"\xef\xbb\xbfDo re,\r\nmi fa r")
        assert select.select([process.stdout], [], [], 120)[0], "no audio before the text ended"
        pcm, _ = process.communicate(b"e")
    np.testing.assert_allclose(
        np.frombuffer(pcm, "<i2") / 32768, read_audio(tmp_path / "o.wav"), atol=1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("transcribe --model {tmp} {clip}", "not a unistream model"),
        ("transcribe --model {tmp}/none {clip}", "none: no such folder"),
        ("transcribe --model {smoke}/tokenizer/model {clip}", "speech tokenizer alone"),
        ("transcribe --model {model} {model}/config.json", "config.json: cannot be decoded"),
        ("speak --model {model} --text banana --out {tmp}/o.wav", "cannot say 'banana'"),
        ("speak --model {model} --text ... --out {tmp}/o.wav", "no words"),
        ("speak --model {model} --text do --out {tmp}/o.txt", "o.txt: the output must be"),
        ("speak --model {model} --text do --out {clip}/o.wav", "a.wav"),
        ("speak --model {model} --text do --voice {clip} --out {clip}", "is also an input"),
        ("speak --model {model} --text do --voice no.wav --out {tmp}/o.wav", "no.wav: no such"),
        ("eval asr --model {model} --data {smoke}/corpus/data --split x", "no split 'x'"),
        ("train {root}/experiments/an4.py --workdir {tmp}/w", "needs --data"),
        ("train {root}/experiments/smoke.py --workdir {tmp}/w --tts.steps 5", "name=value"),
        ("prepare {tmp} --format an4 --out {tmp}/d", "holds no utterances"),
        ("dance", "no command 'dance'"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(
    smoke, model, clip, tmp_path, capsys, arguments, cause
):
    places = {"smoke": smoke, "model": model, "clip": clip, "tmp": tmp_path, "root": ROOT}
    assert main([argument.format(**places) for argument in arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]


@pytest.mark.parametrize(
    ("script", "options", "figure"),
    [
        ("train.py", ["--stages", "asr", "--steps", "1", "--variants", "jax"], "tokens_per_s"),
        ("flashtts.py", ["--heads", "2", "--words", "1", "--pace", "999"], "first_packet_ms"),
        ("stream.py", ["--variants", "auto", "--rows", "frame", "--tokenizer", "spectral"], "ms"),
    ],
)
@pytest.mark.slow
def test_benchmarks_run_without_audio_and_data_libraries(tmp_path, script, options, figure):
    absent = ["grain", "array_record", "orbax", "soundfile", "soxr", "tyro", "jiwer", "pydantic"]
    for name in absent:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, f"experiments/benchmarks/{script}", "--preset", "toy", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([*command, *options], cwd=ROOT, env=environment)
    assert all(row[figure] > 0 for row in json.loads(output.splitlines()[-1])["results"])
