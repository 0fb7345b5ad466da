import pytest

from tests import foreign
from tests.conftest import ROOT
from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import Run
from unistream_jax.recipes.overrides import load_experiment


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder, tts = tmp_path_factory.mktemp("checkpoints"), foreign.vibevoice_tts()
    asr = foreign.vibevoice_asr(tts)
    foreign.save(tts, folder / "tts")
    foreign.save(asr, folder / "same")
    asr.model.semantic_tokenizer_encoder.head.conv.bias += 1
    foreign.save(asr, folder / "other")
    return folder


def import_both(file, checkpoints, asr, workdir, *overrides):
    sources = f"vibevoice.source={checkpoints}/tts", f"vibevoice_asr.source={checkpoints}/{asr}"
    experiment = load_experiment(ROOT / f"experiments/paper/{file}.py", [*sources, *overrides])
    for stage in experiment.stages[:2]:
        (workdir / stage.name).mkdir(exist_ok=True)
        stage.run(Run(experiment, workdir))


@pytest.mark.parametrize("file", ["asr", "unified_both_teachers"])
def test_different_encoders_are_refused_at_the_import(checkpoints, tmp_path, file):
    message = "asr: 'vibevoice_asr' and 'vibevoice' have different speech encoders"
    with pytest.raises(UserError, match=message):
        import_both(file, checkpoints, "other", tmp_path)
    assert not (tmp_path / "vibevoice_asr/model").exists()


def test_the_same_encoders_pass(checkpoints, tmp_path):
    import_both("unified_both_teachers", checkpoints, "same", tmp_path)
    assert (tmp_path / "vibevoice_asr/model").exists()


def test_models_that_share_no_latents_may_differ(checkpoints, tmp_path):
    import_both("asr", checkpoints, "other", tmp_path, "asr_emilia.tokenizer=vibevoice_asr")
    assert (tmp_path / "vibevoice_asr/model").exists()
