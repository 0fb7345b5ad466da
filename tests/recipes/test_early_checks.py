"""`train` refuses before any stage trains, and names the setting to change."""

import re
import shlex
from dataclasses import replace

import chex
import numpy as np
import pytest

from tests.conftest import ROOT
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import hum_corpus, hum_words
from unistream_jax.data import rejections
from unistream_jax.data.shards import DataSet
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.recipes.experiment import Run
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.recipes.runner import check_ahead


def hums(count, words, name="x"):
    rng = np.random.default_rng(0)
    texts = (rng.choice(["do", "re", "mi", "fa"], words).tolist() for _ in range(count))
    return [hum_words(f"{name}{n}", x, ["low", "high"][n % 2], rng) for n, x in enumerate(texts)]


def untimed(item):
    return replace(item, words=None, text=" ".join(word.text for word in item.words))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, short = tmp_path_factory.mktemp("data"), hums(12, 4)
    for name, corpus in {
        "short": short,
        "long": [*short, *hums(8, 30, "long")],
        "untimed": list(map(untimed, short)),
        "partly_timed": [*short[:9], *map(untimed, short[9:])],
        "french": [replace(item, language="fr") for item in short],
        "one_speaker": [replace(item, speaker="a") for item in short],
        "test_only": [replace(item, split="test") for item in short],
    }.items():
        store_utterances(corpus, folder / name)
    return folder


@pytest.fixture
def refusal(data, tmp_path, capsys):
    def train(file, name, *overrides):
        folders = "--workdir", tmp_path / "w", *(["--data", data / name] if name else [])
        assert main(["train", *map(str, (ROOT / f"experiments/{file}.py", *folders)), *overrides])
        (line,) = capsys.readouterr().err.splitlines()
        assert not (tmp_path / "w").exists()
        return line

    return train


def passes(file, folder, overrides):
    experiment = load_experiment(ROOT / f"experiments/{file}.py", [f"data={folder}", *overrides])
    return check_ahead(Run(experiment, folder / "none"), experiment.running_stages, ()) == []


@pytest.mark.parametrize(
    ("file", "name", "settings"),
    [
        (
            "an4",
            "long",
            {f"{s}.row_length" for s in ("tts.tts", "asr.asr", "unified.tts", "unified.asr")},
        ),
        (
            "flashtts_toy",
            "long",
            {
                "tokenizer.row_tokens",
                "heads.row_length",
                "language_model.row_length",
                "language_model.max_text_tokens",
            },
        ),
        ("flashtts_toy", "french", {"language_model.languages"}),
    ],
)
def test_the_settings_that_a_refusal_names_admit_the_data(refusal, data, file, name, settings):
    line = refusal(file, name)
    assert "% of the hours" in line and "the limit is 5%" in line
    overrides = shlex.split(re.search(r"; add ([^;]*)", line)[1])
    assert {override.partition("=")[0] for override in overrides} == settings
    assert passes(file, data / name, overrides)


def test_data_without_timestamps_is_refused_under_any_limit(refusal):
    line = refusal("smoke", "untimed", "max_rejected_share=1")
    assert "100% of the hours" in line and "without --no-align" in line and "add" not in line


def test_a_user_may_choose_to_train_on_the_rest(refusal, data):
    (override,) = re.findall(r"max_rejected_share=\S+", refusal("smoke", "partly_timed"))
    assert 0.2 < float(override.partition("=")[2]) < 0.35
    assert passes("smoke", data / "partly_timed", [override])


def test_data_that_a_stage_makes_is_checked_before_the_tokenizer_trains(tmp_path, capsys):
    overrides = "corpus.utterances=20", "unified.asr.row_length=16"
    assert main(
        ["train", str(ROOT / "experiments/smoke.py"), "--workdir", str(tmp_path), *overrides]
    )
    assert "add unified.asr.row_length=" in capsys.readouterr().err
    assert (tmp_path / "corpus/data").exists() and not (tmp_path / "tokenizer").exists()


def test_a_sample_of_a_large_split_weighs_utterances_by_their_length(data, monkeypatch):
    split = DataSet(data / "long")["train"]

    def long_share():
        return sum(x for label, x in rejections.Sample.of(split).shares if "long" in label.id)

    whole = long_share()
    monkeypatch.setattr(rejections, "SAMPLED_UTTERANCES", 16)
    assert whole > 0.75 and long_share() == pytest.approx(whole, abs=1 / 16)


@pytest.mark.parametrize(
    ("file", "name", "override", "cause"),
    [
        (
            "cyclecodec_small",
            "short",
            "codec.loss_weights.contrastive=0",
            "'contrastive'; .* contrast,",
        ),
        ("cyclecodec_small", "one_speaker", "seed=0", "needs two speakers"),
        ("cyclecodec_small", "test_only", "seed=0", "no split 'train'"),
        ("cyclecodec_small", "short", "codec.training.remat=full", "remat has no effect"),
        ("smoke", "", "asr.loss_weights.diffusion=0", "asr.loss_weights names 'diffusion'"),
        ("smoke", "", "tokenizer.loss_weights.kl=nan", "must be a number"),
        ("smoke", "", "tokenizer.loss_weights.speaking_errors=1", "has no gradient"),
        ("smoke", "", "asr.sampling.steps=3", "no effect without a tts task"),
        ("smoke", "", "unified.lora.scale=1", "no effect without lora.rank"),
        ("smoke", "", "asr_latents.augmentation=none", "views has no effect"),
        ("smoke", "", "asr_latents.corpus=emilia", "which it does not read"),
        ("smoke", "", "tts.model.vocabulary=4096", "works it out from its inputs"),
        ("smoke", "", "unified.tts.layout.words=3", "not trained on this stage's tts layout"),
        ("smoke", "short", "corpus.utterances=9", "takes that stage's place"),
        ("smoke", "short", "data=other", "two data sets"),
        ("corpus", "short", "seed=0", "no stage reads it"),
        ("flashtts_toy", "", "teacher.model.codes=9", "works it out from its inputs"),
        ("flashtts_toy", "", "tokens.keep_mel=false", "needs tokens.keep_mel=true"),
    ],
)
def test_a_setting_that_would_be_ignored_or_fail_later_is_refused(
    refusal, file, name, override, cause
):
    assert re.search(cause, refusal(file, name, override))


def test_each_stage_that_builds_on_a_model_draws_anew_and_its_variants_draw_alike(tmp_path):
    def seeds(file, *overrides):
        run = Run(load_experiment(ROOT / f"experiments/{file}.py", overrides), tmp_path)
        return {stage.name: run.seed(stage.name) for stage in run.experiment.training_stages}

    found = seeds("quickstart_student", "seed=3")
    assert found["tts"] == found["asr"] == 3 and len({*found.values()}) == 3
    assert seeds("smoke")["unified"] == seeds("smoke", "unified.tts_teacher=none")["unified"]
    assert seeds("smoke")["unified"] != found["unified"]
    found = seeds("flashtts_toy")
    assert found["teacher"] != found["student"] and found["language_model"] != found["heads"]
    assert seeds("cyclecodec_small")["cycle"] == seeds("ablations/cyclecodec_no_cycle")["no_cycle"]


def test_paired_codec_trials_get_the_same_batches(tmp_path):
    data = store_utterances(hum_corpus(8, 0), tmp_path / "data")

    def batches(file):
        run = Run(
            load_experiment(ROOT / f"experiments/{file}.py", [f"data={data.folder}"]), tmp_path
        )
        stages = run.experiment.training_stages
        return [stage.feed(run, stages[0].starting_point(run)).training[3] for stage in stages]

    full, ablated = batches("cyclecodec_small"), batches("ablations/cyclecodec_no_contrast")
    chex.assert_trees_all_equal(full, ablated)
    assert not np.array_equal(full[0].speech, full[1].speech)
