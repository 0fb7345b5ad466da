"""The FlashTTS files that release 0.1.0 wrote still open, and its work folder resumes."""

import pytest

import unistream_jax as us
from tests import released

pytestmark = pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")


@pytest.fixture
def expected(tmp_path):
    with released.unpacked("flashtts", tmp_path) as values:
        yield values


@pytest.mark.parametrize("folder", ["work/corpus/data", "work/tokens/data"])
def test_a_data_set_reads_as_it_did(expected, folder):
    assert released.contents(folder) == expected["data"][folder]


def test_a_model_speaks_as_it_did(expected):
    voice = released.first_hum("work/corpus/data")
    audio = us.load("model").synthesize("do re", voice, language="up")
    released.assert_loudness(audio, expected["speech"])


def test_an_evaluation_resumes(expected):
    released.assert_evaluation_resumes(expected["eval"])


@pytest.mark.cpu
def test_a_work_folder_resumes(expected):
    """Its batches differ now, but the last two steps of `student` are too small to go far."""
    released.resume(expected["train"])
    released.assert_weights("work/export/flashtts", "model", atol=1e-3)
    assert us.load("work/export/flashtts").config == us.load("model").config
