import json
import struct
import zlib

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unistream_jax as us
from tests.cyclecodec import toys
from unistream_jax import cyclecodec
from unistream_jax.audio.files import read_audio, write_audio
from unistream_jax.audio.mel import HOP
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import PITCHES, hum_words
from unistream_jax.cyclecodec.model import CycleCodec
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.data.utterance import Utterance
from unistream_jax.evaluation import signal_scores
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.serving.mel_player import MelPlayer
from unistream_jax.weights.code_file import Encoded

RNG = np.random.default_rng(0)
HUMS = [hum_words(voice, ["do", "fa", "re"], voice, RNG) for voice in PITCHES]


def noise(seconds):
    length = round(seconds * 24000)
    return (RNG.normal(0, 0.05, length) * (1.1 + np.sin(np.arange(length) / 999))).astype("f")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codec")
    toys.folder(toys.MEL).save(folder / "model")
    for name, samples in {
        "a": noise(2),
        "voice": HUMS[1].audio,
        "silent": 0 * noise(1),
        "short": noise(0.1),
    }.items():
        write_audio(folder / f"{name}.wav", samples)
    (folder / "text.wav").write_text("no audio")
    us.load(folder / "model").encode(folder / "a.wav").save(folder / "a.codes")
    content = (folder / "a.codes").read_bytes()
    (folder / "cut.codes").write_bytes(content[:-9])
    (folder / "flipped.codes").write_bytes(content[:99] + bytes([content[99] ^ 1]) + content[100:])
    (folder / "later.codes").write_bytes(content[:6] + b"\x02" + content[7:])
    Codec(toys.folder(toys.MEL, 1)).encode(folder / "a.wav").save(folder / "other.codes")
    return folder


@pytest.mark.parametrize("config", [toys.MEL, toys.WAVEFORM], ids=["mel", "waveform"])
def test_windows_leave_no_trace(config, monkeypatch):
    whole, audio = Codec(toys.folder(config)), (noise(6.5), 24000)
    monkeypatch.setattr(windowed := Codec(toys.folder(config)), "_window", 256)
    encoded = whole.encode(audio)
    assert len(set(encoded.codes)) > 5 and len(encoded.codes) == 488
    np.testing.assert_array_equal(windowed.encode(audio).codes, encoded.codes)
    decoded = whole.decode(encoded)
    assert len(decoded) == len(audio[0]) and decoded.std() > 1e-4
    if config.on_mel:  # Phase reconstruction would magnify rounding, and has its own test.
        frames = (np.concatenate([*codec._frames(encoded)]) for codec in (windowed, whole))
        np.testing.assert_allclose(*frames, atol=1e-4)
    else:
        np.testing.assert_allclose(windowed.decode(encoded), decoded, atol=1e-5)


@pytest.mark.parametrize("config", [toys.MEL, toys.WAVEFORM], ids=["mel", "waveform"])
def test_hidden_states_are_those_of_training_in_any_windows(config, monkeypatch):
    folder, audio = toys.folder(config), noise(4.01)
    monkeypatch.setattr(codec := Codec(folder), "_window", 256)
    network = CycleCodec(config).with_params(folder.params["cyclecodec"])
    # The last samples reach into one more mel frame, which `encode` also reads.
    frames = clip_frames(np.pad(audio, (0, HOP)), config.on_mel)[None]
    wanted = jax.jit(lambda x: network.analyse(x).hidden_states)(frames)
    found = codec.hidden_states((audio, 24000))
    assert [x.shape[1] for x in found] == ([301] if config.on_mel else [301 * 16, 301])
    for mine, whole in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine, whole[:, : mine.shape[1]], atol=1e-3)


def test_a_codec_computes_in_floats_only(files):
    assert isinstance(cyclecodec.load(files / "model", "bfloat16"), Codec)
    with pytest.raises(us.UserError, match="takes no precision 'int8'"):
        cyclecodec.load(files / "model", "int8")


def test_neither_level_nor_added_silence_changes_the_codes(files):
    codec, audio = us.load(files / "model"), noise(1.234)
    plain = codec.encode((audio, 24000))
    changed = codec.encode((np.pad(audio / 64, (0, 9999)), 24000))
    np.testing.assert_array_equal(changed.codes[: len(plain.codes)], plain.codes)
    np.testing.assert_allclose(changed.speaker, plain.speaker, atol=1e-4)
    assert changed.level == pytest.approx(plain.level / 64)
    for samples in (np.zeros(5000), np.zeros(1)):
        np.testing.assert_array_equal(codec.decode(codec.encode((samples, 24000))), samples)


def test_phase_reconstruction_is_in_time_and_the_same_in_pieces():
    audio = np.pad(HUMS[0].audio, 3000)
    mel = clip_frames(audio, on_mel=True)

    def played(cuts):
        player = MelPlayer.by_phase(16, 10)
        return np.concatenate([*map(player.feed, np.split(mel, cuts)), player.close()])

    np.testing.assert_array_equal(decoded := played([]), played([1, 4, 31]))
    found = clip_frames(decoded, on_mel=True)
    errors = [np.abs(np.roll(found, shift, axis=0) - mel).mean() for shift in (-1, 0, 1)]
    assert len(decoded) == len(mel) * HOP and np.argmin(errors) == 1


@given(st.integers(1, 16), st.integers(1, 9999))
def test_a_code_file_is_its_bits_and_gives_them_back(tmp_path_factory, bits, samples):
    path, frames = tmp_path_factory.getbasetemp() / "x.codes", -(-samples // HOP)
    codes = np.random.default_rng(samples).integers(2**bits, size=frames).astype(np.uint16)
    Encoded(codes, np.ones(128, "f"), samples, 0.5, bits, b"12345678").save(path)
    assert path.stat().st_size == 32 + 512 + -(-frames * bits // 8) + 4
    opened = Encoded.open(path)
    assert (opened.samples, opened.level, opened.codes.tolist()) == (samples, 0.5, codes.tolist())


def test_the_commands_agree_with_python(files, tmp_path, monkeypatch):
    monkeypatch.chdir(files)
    out, codec = tmp_path / "out.wav", us.load("model")
    assert main(["encode", "--model", "model", "a.wav", "--out", f"{tmp_path}/a.codes"]) == 0
    assert (tmp_path / "a.codes").stat().st_size == 2 * 600 // 8 + 4 * 8 + 36
    resynthesis = codec.decode(Encoded.open("a.codes"))
    converted = codec.convert("a.wav", "voice.wav")
    assert np.abs(converted - resynthesis).max() > 1e-3
    for command, wanted in {
        f"decode {tmp_path}/a.codes": resynthesis,
        "decode a.codes --voice voice.wav": converted,
        "convert a.wav --voice voice.wav": converted,
    }.items():
        assert main([*command.split(), "--model", "model", "--out", str(out)]) == 0
        np.testing.assert_allclose(read_audio(out), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("convert a.wav --voice silent.wav", "silent.wav: is silent"),
        ("convert a.wav --voice short.wav", "short.wav: has under 0.3 s"),
        ("convert a.wav --voice text.wav", "text.wav: cannot be decoded"),
        ("decode cut.codes", "is truncated; 9 byte"),
        ("decode flipped.codes", "is damaged"),
        ("decode later.codes", "format version 2"),
        ("decode other.codes", "made by another model"),
        ("decode a.wav", "not a code file"),
        ("encode a.wav", "a code file is no audio"),
        ("speak --text do", "holds no TTS model, but a CycleCodec model"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(
    files, tmp_path, monkeypatch, capsys, command, cause
):
    monkeypatch.chdir(files)
    (out := tmp_path / "out.wav").write_text("kept")
    assert main([*command.split(), "--model", "model", "--out", str(out)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and out.read_text() == "kept" and len([*tmp_path.iterdir()]) == 1


def test_every_truncation_is_named(files, tmp_path):
    content = (files / "a.codes").read_bytes()
    for length in range(1, len(content)):
        (tmp_path / "x").write_bytes(content[:length])
        with pytest.raises(us.UserError, match="truncated"):
            Encoded.open(tmp_path / "x")


def test_scoring_counts_what_it_cannot_score(files, tmp_path, capsys):
    for module in ("pystoi", "pesq", "resemblyzer", "matplotlib"):
        pytest.importorskip(module)
    odd = [Utterance("silent", 0 * noise(1), "x"), Utterance("short", noise(0.1), "y")]
    store_utterances([*HUMS, *odd], tmp_path / "data")
    shared = ["--model", str(files / "model"), "--data", str(tmp_path / "data"), "--json"]
    shared += ["--judge", "hums"]

    assert main(["eval", "codec", *shared]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["utterances"] == 4 and result["source_wer"] == 0 < result["wer"]
    for name in ("stoi", "pesq", "voicing_f1"):
        missing = {item["id"] for item in result["items"] if item[name] is None}
        assert "silent" in missing and len(missing) == result["unscored"][name] < 4
    assert result["items"][-1]["stoi"] is result["items"][-1]["pesq"] is None  # The short one.

    assert main(["eval", "conversion", *shared, "--rounds", "2", "--out", f"{tmp_path}/o"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["unscored"] < result["utterances"] == 4 and len(result["rounds"]) == 2
    assert 'alt="Scores by round"' in (tmp_path / "o/report.html").read_text()
    for score, best in {signal_scores.stoi: 1, signal_scores.voicing_f1: 1}.items():
        assert score(HUMS[1].audio, HUMS[1].audio) == pytest.approx(best)


def test_a_version_1_code_file_opens(tmp_path):
    content = struct.pack("<6sHHHQf8sf", b"USCODE", 1, 10, 1, 321, 0.25, b"codebook", -2.0)
    content += bytes([0b11111111, 0b11000000, 0b00010000])
    (tmp_path / "x").write_bytes(content + struct.pack("<I", zlib.crc32(content)))
    opened = Encoded.open(tmp_path / "x")
    assert (opened.codes.tolist(), opened.speaker.tolist(), opened.samples) == (
        [1023, 1],
        [-2],
        321,
    )
