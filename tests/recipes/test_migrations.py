"""Headers that `experiments/smoke.py` wrote at format version 1."""

import shutil
from dataclasses import replace

import chex
import pytest

from tests import toys
from tests.conftest import ROOT
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import Rehearsal, Run
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.recipes.stage_settings import check_unchanged
from unistream_jax.weights.model_folder import ModelFolder

OLD, SMOKE = ROOT / "tests/fixtures/version_1", ROOT / "experiments/smoke.py"


def test_a_model_folder_opens(tmp_path):
    config = Rehearsal(load_experiment(SMOKE)).model("unified").config
    config = replace(config, unistream=config.unistream.for_text_tokens(264))
    saved = ModelFolder(config, toys.random_weights(config.init_params), toys.TEXT)
    saved.save(tmp_path)
    shutil.copy(OLD / "config.json", tmp_path)
    opened = ModelFolder.open(tmp_path)
    assert opened.config == config
    chex.assert_trees_all_equal(opened.params, saved.params)


def test_a_stage_resumes_unless_a_setting_that_matters_has_changed(tmp_path):
    (tmp_path / "unified/checkpoints").mkdir(parents=True)
    shutil.copy(OLD / "stage.json", tmp_path / "unified")

    def check(*overrides):
        experiment = load_experiment(SMOKE, overrides)
        check_unchanged(Run(experiment, tmp_path), experiment["unified"])

    check()
    check(
        *(f"unified.training.{x}" for x in ("accumulation=2", "remat=full", "checkpoint_every=7"))
    )
    with pytest.raises(UserError, match=r"unified\.lora\.rank = 0, not 4"):
        check("unified.lora.rank=4")


def test_a_data_set_without_an_index_opens_whole(tmp_path):
    shutil.unpack_archive(OLD / "data.tar.gz", tmp_path, filter="data")
    split = DataSet(tmp_path)["train"]
    assert [label.text for label in split.labels] == ["re", "do", "do"]
    assert [round(float(split.audio(n)[0]), 2) for n in range(3)] == [0.1, 0.2, 0.3]
    assert split.summary.shards == 2 and split.speakers.of(2).tolist() == [0, 2]
