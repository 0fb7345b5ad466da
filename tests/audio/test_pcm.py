import numpy as np
import pytest

from tests.audio import media
from unistream_jax.audio.files import encode_mp3, pcm_bytes, pcm_stream, stream_pcm
from unistream_jax.errors import UserError

SAMPLES = media.voice(24000, 1)


def received(folder, content, rate=None):
    (folder / "pipe").write_bytes(content)
    with (folder / "pipe").open("rb") as stream:
        return np.concatenate(list(stream_pcm(stream, rate)))


@pytest.mark.parametrize("cuts", [[], [0, 1, 30, 64, 100]])
def test_our_own_pcm_is_plain_to_other_readers_and_keeps_its_rate(tmp_path, cuts):
    content = b"".join(pcm_stream(np.split(SAMPLES, cuts)))
    np.testing.assert_allclose(np.frombuffer(content, "<i2") / 32767, SAMPLES, atol=5e-5)
    np.testing.assert_allclose(received(tmp_path, content), SAMPLES, atol=1e-4)
    assert len(received(tmp_path, content, 48000)) == 12000


def test_other_pcm_is_at_16_khz(tmp_path):
    assert len(received(tmp_path, pcm_bytes(SAMPLES))) == 36000
    assert len(received(tmp_path, bytes(21))) == 15


@pytest.mark.parametrize("suffix", ["wav", "m4a", "webm", "aiff", "mp3", "wma"])
def test_a_file_is_not_taken_for_samples(tmp_path, suffix):
    with pytest.raises(UserError, match="pass an audio file by its name"):
        received(tmp_path, media.write(tmp_path / f"a.{suffix}", 0.2).read_bytes())


def test_an_mp3_without_tags_is_not_taken_for_samples(tmp_path):
    with pytest.raises(UserError, match="pass an audio file by its name"):
        received(tmp_path, encode_mp3(SAMPLES))
    assert len(received(tmp_path, b"\xff\xfb\x90\0" + pcm_bytes(SAMPLES), 24000)) == 24002
