"""The Uni-Stream files that release 0.1.0 wrote still open, and its work folder resumes."""

import pytest

import unistream_jax as us
from tests import released
from unistream_jax.data.shards import DataSet

pytestmark = pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")


@pytest.fixture
def expected(tmp_path):
    with released.unpacked("unistream", tmp_path) as values:
        yield values


@pytest.mark.parametrize(
    "folder", ["work/corpus/data", "work/tts_latents/data", "work/asr_latents/data", "labelled"]
)
def test_a_data_set_reads_as_it_did(expected, folder):
    assert released.contents(folder) == expected["data"][folder]


def test_a_model_hears_what_it_did(expected):
    words = us.load("model").transcribe(*released.first_hum("work/corpus/data"))
    assert [word.text for word in words] == expected["words"]


@pytest.mark.parametrize("model", ["model", "student", "student_and_vocoder"])
def test_a_model_speaks_as_it_did(expected, model):
    audio = us.load(model).synthesize("do re", released.first_hum("work/corpus/data"))
    released.assert_loudness(audio, expected["speech"][model])


def test_an_aligner_times_words_as_it_did(expected):
    released.command("label", "work/corpus/data", "--times", "aligner", "--out", "again")
    found, wanted = (
        [word for split in DataSet(x).splits.values() for y in split.labels for word in y.words]
        for x in ("again", "labelled")
    )
    assert wanted and [word.text for word in found] == [word.text for word in wanted]
    for word, then in zip(found, wanted, strict=True):
        assert (word.start, word.end) == pytest.approx((then.start, then.end), abs=0.05)


def test_an_evaluation_resumes(expected):
    released.assert_evaluation_resumes(expected["eval"])


@pytest.mark.cpu
def test_a_work_folder_resumes_with_the_same_losses(expected):
    """It stopped in `asr`. Stage 2 then starts from, and is taught by, the release's `tts`."""
    log = released.resume(expected["train"], "unified.training.steps=2")
    released.assert_logged(log, expected["train"]["log"], "loss", "gradient_norm")
    assert us.load("work/export/unistream").config == us.load("model").config
