"""A trained model gives the same transcript, however the audio reaches it."""

import numpy as np
import pytest
import soundfile

import unistream_jax as us
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import hum_words

CLIP = hum_words("x", ["re", "fa", "do", "mi"], "low", np.random.default_rng(1))
FORMS = {
    "opposite": (np.stack([CLIP.audio, -CLIP.audio], 1), "PCM_16"),
    "at -60 dB": (CLIP.audio / 1000, "FLOAT"),
    "16 bits in int32": ((CLIP.audio * 2**15).astype(np.int32), "PCM_32"),
    "24 bits in int32": ((CLIP.audio * 2**23).astype(np.int32), "PCM_32"),
}


@pytest.mark.parametrize("name", FORMS)
def test_as_a_file_an_array_or_chunks(smoke, tmp_path, capsys, name):
    (samples, subtype), model = FORMS[name], us.load(smoke / "export/unistream")
    words, session = model.transcribe(samples, 24000), model.listen()
    assert " ".join(word.text for word in words) == CLIP.text
    found = [word for chunk in np.array_split(samples, 97) for word in session.feed(chunk, 24000)]
    assert found + session.close() == words
    soundfile.write(tmp_path / "a.wav", samples, 24000, subtype)
    assert main(["transcribe", "--model", f"{smoke}/export/unistream", f"{tmp_path}/a.wav"]) == 0
    assert capsys.readouterr().out == f"{CLIP.text}\n"


def test_through_a_pipe_from_speak_with_default_settings(smoke, unistream):
    model = "--model", smoke / "export/unistream"
    spoken = unistream("speak", *model, "--text", CLIP.text, "--out", "-").stdout
    found = unistream("transcribe", *model, "-", stdin=spoken).stdout
    assert found == unistream("transcribe", *model, "--rate=24000", "-", stdin=spoken).stdout
    assert len(found.split()) == 4
