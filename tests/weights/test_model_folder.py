import json
from unittest.mock import Mock

import chex
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests import toys
from tests.unistream.toys import ASR, NETWORK
from unistream_jax.errors import TransientError, UserError
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.layouts import FixedRatioLayout
from unistream_jax.weights.import_export import fetch
from unistream_jax.weights.model_folder import ModelFolder, model_fingerprint
from unistream_jax.weights.tensor_files import write_tensors

CONFIG = {
    "speech_tokenizer": toys.SPECTRAL,
    "unistream": NETWORK,
    "asr": ASR,
    "tts": FixedRatioLayout(tokens=2),
}
SAVED = ModelFolder(CONFIG, toys.random_weights(ModelFolder(CONFIG).init_params), toys.TEXT)


def test_a_folder_returns_everything_and_is_never_overwritten(tmp_path):
    SAVED.save(tmp_path)
    opened = ModelFolder.open(tmp_path)
    assert opened.parts == CONFIG and opened.text.vocabulary == {"do", "re", "mi", "fa"}
    assert opened.text.encode_word("Re,") == toys.TEXT.encode_word("re")
    chex.assert_trees_all_equal(opened.params, SAVED.params)
    with pytest.raises(UserError, match="already exists"):
        SAVED.save(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "not valid JSON"),
        ("tokenizer.json", "not a tokenizer"),
        ("model.safetensors", "cannot be read"),
    ],
)
def test_a_truncated_file_is_named(tmp_path, name, cause):
    SAVED.save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{name}: {cause}"):
        ModelFolder.open(tmp_path)


def part(kind, **config):
    return {"parts": {"asr": {"type": kind, "config": config}}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "format version 4"),
        ({"version": 1}, "format version 1"),
        ({"format": None}, "not a unistream model"),
        (part("unistream/asr", frames="many"), "asr: frames: Input should be a valid integer"),
        (part("unistream/asr", frames=0), "frames must be above 0"),
        (part("spectral"), "is missing"),
        (part("os.system"), "needs the model part 'os.system', which is not registered"),
        ({"parts": []}, "parts: Input should be a valid dictionary"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, change, cause):
    SAVED.save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=cause):
        ModelFolder.open(tmp_path)


@pytest.mark.parametrize(("status", "kind"), [(503, TransientError), (404, UserError)])
def test_an_outage_of_the_hub_is_restartable(monkeypatch, status, kind):
    error = OSError("no answer")
    error.response = Mock(status_code=status)
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(kind, match="no answer"):
        fetch("owner/name")


def change_weights(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(tensors | change(tensors), folder / "model.safetensors")


def zero_bytes(folder, start, share):
    """Of the values, so that the file still parses."""
    content = bytearray((path := folder / "model.safetensors").read_bytes())
    first = 8 + int.from_bytes(content[:8], "little")
    begin, count = (int((len(content) - first) * x) for x in (start, share))
    content[first + begin : first + begin + count] = bytes(count)
    path.write_bytes(content)


def with_nan(tensors):
    kernel = tensors["unistream/embedding"].copy()
    kernel[3, 4] = -np.nan
    return {"unistream/embedding": kernel}


def other_tokenizer(*words):
    return lambda folder: TextTokenizer.train(words, 280).save(folder / "tokenizer.json")


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: zero_bytes(folder, 0, 1),
        lambda folder: zero_bytes(folder, 0.5, 0.5),
        lambda folder: zero_bytes(folder, 0.9, 0.01),
        lambda folder: change_weights(folder, with_nan),
        other_tokenizer("one", "two", "three"),
        other_tokenizer("so", "la", "ti", "ut"),
    ],
    ids=["all_zero", "half_zero", "stretch", "nan", "other_tokenizer", "same_size_tokenizer"],
)
def test_damaged_weights_and_another_models_tokenizer_are_refused(tmp_path, harm, has_checksums):
    SAVED.save(tmp_path)
    if not has_checksums:
        (tmp_path / "checksums.json").unlink()
    ModelFolder.open(tmp_path, lazy=True)
    harm(tmp_path)
    with pytest.raises(UserError, match=r"damaged|another model"):
        ModelFolder.open(tmp_path, lazy=True)


def test_layers_that_were_never_trained_are_not_taken_for_zeroed_ones(tmp_path):
    params = jax.jit(ModelFolder(CONFIG).init_params)(jax.random.key(0))
    ModelFolder(CONFIG, params, toys.TEXT).save(tmp_path)
    (tmp_path / "checksums.json").unlink()
    chex.assert_trees_all_equal(ModelFolder.open(tmp_path).params, params)


def test_other_line_ends_and_a_users_files_change_nothing(tmp_path):
    SAVED.save(tmp_path)
    before = model_fingerprint(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    (tmp_path / "mine.safetensors").write_text("mine")
    assert ModelFolder.open(tmp_path).parts == CONFIG and model_fingerprint(tmp_path) == before


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_never_stored(tmp_path, dtype, value):
    largest = ml_dtypes.finfo(dtype).max
    write_tensors(tmp_path, {"x": np.array([largest, -largest, -0.0], dtype)})
    with pytest.raises(UserError, match="x has NaN or infinite values"):
        write_tensors(tmp_path, {"x": np.array([1, value, -1], dtype)})
