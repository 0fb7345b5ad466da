"""The CycleCodec files that release 0.1.0 wrote still open, and its work folder resumes."""

from pathlib import Path

import numpy as np
import pytest

import unistream_jax as us
from tests import released
from unistream_jax.weights.code_file import Encoded


@pytest.fixture
def expected(tmp_path):
    with released.unpacked("cyclecodec", tmp_path) as values:
        yield values


def test_a_data_set_reads_as_it_did(expected):
    assert released.contents("data") == expected["data"]["data"]


def test_a_code_file_decodes_as_it_did(expected):
    encoded = Encoded.open("hum.codes")
    assert encoded.codes.tolist() == expected["codes"]
    assert encoded.speaker.tolist() == expected["speaker"]
    assert (encoded.samples, encoded.level) == pytest.approx(
        (expected["samples"], expected["level"])
    )
    released.assert_loudness(us.load("model").decode(encoded), expected["decoded"])


def test_a_model_encodes_as_it_did(expected):
    encoded = us.load("model").encode(released.first_hum("data"))
    assert np.mean(encoded.codes == expected["codes"]) > 0.97  # Rounding may decide a near tie.
    np.testing.assert_allclose(encoded.speaker, expected["speaker"], atol=2e-3)


@pytest.mark.cpu
def test_a_work_folder_resumes(expected):
    """Its batches differ now, but the last two steps of `cycle` are too small to go far."""
    released.resume(expected["train"])
    released.assert_weights("work/export/cyclecodec", "model", atol=1e-3)
    released.command("decode", "hum.codes", "--model", "work/export/cyclecodec", "--out", "a.wav")
    assert Path("a.wav").stat().st_size > 2 * expected["samples"]
