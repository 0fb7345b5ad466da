"""A trained model hears the same words, however the audio reaches it."""

import numpy as np
import pytest
import soundfile

import unistream_jax as us
from unistream_jax.cli.main import main
from unistream_jax.corpus.readers.tones import hum_words

SAID = hum_words("x", ["re", "fa", "do", "mi"], "low", np.random.default_rng(1))
FORMS = {
    "opposite": (np.stack([SAID.audio, -SAID.audio], 1), "PCM_16"),
    "at -60 dB": (SAID.audio / 1000, "FLOAT"),
    "16 bits in int32": ((SAID.audio * 2**15).astype(np.int32), "PCM_32"),
    "24 bits in int32": ((SAID.audio * 2**23).astype(np.int32), "PCM_32"),
}


@pytest.mark.parametrize("name", FORMS)
def test_as_a_file_an_array_or_chunks(smoke, tmp_path, capsys, name):
    (samples, subtype), model = FORMS[name], us.load(smoke / "export/unistream")
    words, session = model.transcribe(samples, 24000), model.listen()
    assert " ".join(word.text for word in words) == SAID.text
    heard = [word for chunk in np.array_split(samples, 97) for word in session.feed(chunk, 24000)]
    assert heard + session.close() == words
    soundfile.write(tmp_path / "a.wav", samples, 24000, subtype)
    assert main(["transcribe", "--model", f"{smoke}/export/unistream", f"{tmp_path}/a.wav"]) == 0
    assert capsys.readouterr().out == f"{SAID.text}\n"


def test_through_a_pipe_from_speak_with_default_settings(smoke, unistream):
    model = "--model", smoke / "export/unistream"
    spoken = unistream("speak", *model, "--text", SAID.text, "--out", "-").stdout
    heard = unistream("transcribe", *model, "-", stdin=spoken).stdout
    assert heard == unistream("transcribe", *model, "--rate=24000", "-", stdin=spoken).stdout
    assert len(heard.split()) == 4
