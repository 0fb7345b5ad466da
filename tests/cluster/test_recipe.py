import json
import math
from dataclasses import replace

import pytest

from tests.conftest import ROOT
from unistream_jax.cluster.hardware import parse_hardware
from unistream_jax.cluster.recipe import Schedule, compare_with_recipe, fit_to_hardware
from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import Run, scaled_training
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.recipes.stage_settings import check_unchanged, record_settings
from unistream_jax.train.config import Training

UNIFIED, CODEC, FLASHTTS = (
    ROOT / f"experiments/paper/{name}.py"
    for name in ("unified_tts_teacher", "cyclecodec", "flashtts")
)
SMOKE = ROOT / "experiments/smoke.py"
POD = {"hardware": "v5e-256", "xm": True, "dry_run": True, "workdir": "gs://bucket/run"}


def fitted(path, hardware, *overrides):
    return fit_to_hardware(load_experiment(path, overrides), parse_hardware(hardware))


def submitted_overrides(out):
    pod = json.loads(out)["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    arguments = json.loads(pod["containers"][0]["args"][0])["arguments"]
    return [argument for argument in arguments if "=" in argument]


def start(experiment, workdir, *names):
    run = Run(experiment.resolved(), workdir)
    for name in names:
        (run.folder(name) / "checkpoints").mkdir(parents=True)
        record_settings(run, run.experiment[name])


def resume(experiment, workdir):
    run = Run(experiment.resolved(), workdir)
    for stage in run.experiment.stages:
        check_unchanged(run, stage)


def test_a_larger_batch_sees_the_same_data_at_a_higher_rate():
    recipe = Training(300_000, 1e-5, validate_every=2000, checkpoint_every=1000, stop_after=64_000)
    assert scaled_training(recipe, 4, "sqrt", adversarial=False) == replace(
        recipe,
        steps=75_000,
        stop_after=16_000,
        learning_rate=2e-5,
        weight_decay=0.02,
        warmup_share=0.04,
    )
    pod = scaled_training(recipe, 32, "sqrt", adversarial=False)
    assert (pod.steps, pod.warmup_share) == (9375, 0.1)
    assert (pod.log_every, pod.validate_every, pod.checkpoint_every) == (20, 937, 1000)


def test_the_rule_keeps_a_long_warm_up_and_a_valid_weight_decay():
    recipe = Training(10, warmup_share=0.3, weight_decay=0.5)
    scaled = scaled_training(recipe, 64, "sqrt", adversarial=False)
    assert (scaled.steps, scaled.warmup_share, scaled.weight_decay) == (1, 0.3, 0.9)


def test_a_gan_keeps_its_whole_schedule():
    recipe, run = load_experiment(CODEC), fitted(CODEC, "v5e-256").resolved()
    for name in ("codec", "cycle"):
        assert run[name].rows % 256 == 0 and run[name].training == recipe[name].training
    assert run["codec"].training.steps == 531_000


def test_each_stage_grows_only_as_much_as_it_needs():
    experiment = fitted(SMOKE, "h100x16", "asr.asr.rows=16", "tts.tts.rows=4")
    stages = {stage.name: stage for stage in compare_with_recipe(experiment).stages}
    assert stages["asr"].run == stages["asr"].recipe
    recipe = stages["tts"].recipe
    steps, rate = math.ceil(recipe.steps / 4), 2 * recipe.learning_rate
    assert stages["tts"].run == Schedule({"tts.rows": 16}, steps, rate)
    assert stages["unified"].run.rows == {"asr.rows": 16, "tts.rows": 16}


def test_resolving_twice_changes_nothing_and_keeps_the_recipe():
    experiment = fitted(FLASHTTS, "v5e-256")
    assert experiment.resolved().resolved() == experiment.resolved() != experiment
    comparison = compare_with_recipe(experiment.resolved())
    assert comparison == compare_with_recipe(experiment) and comparison.changed


def test_a_users_multiples_stand():
    experiment = fitted(SMOKE, "h100x16", "tts.batch_multiple=8")
    assert (experiment["tts"].batch_multiple, experiment["asr"].batch_multiple) == (8, 2)
    with pytest.raises(UserError, match=r"multiple of 16, or tts\.batch_multiple=2$"):
        fitted(SMOKE, "h100x16", "tts.batch_multiple=1")
    with pytest.raises(UserError, match=r"tts\.batch_multiple must be above 0, not 0"):
        load_experiment(SMOKE, ["tts.batch_multiple=0"])
    with pytest.raises(UserError, match="no setting 'recipe'"):
        load_experiment(SMOKE, ["recipe=[]"])


def test_a_dry_run_shows_the_recipe_beside_what_the_job_will_run(bench, capsys):
    assert bench.launch(**POD, experiment=UNIFIED, overrides=(), sweep=()) == 0
    out, err = capsys.readouterr()
    rows = [line.split() for line in err.splitlines() if line.startswith("unified ")]
    figures = ["8", "300,000", "1e-05", "256", "9,375", "5.66e-05"]
    assert rows == [["unified", part, *figures] for part in ("asr.rows", "tts.rows")]
    assert "sqrt(k) times the learning rate" in err
    in_the_job = load_experiment(UNIFIED, submitted_overrides(out))
    assert in_the_job == fitted(UNIFIED, "v5e-256")
    assert in_the_job.resolved()["unified"].training.learning_rate == 1e-5 * math.sqrt(32)


def test_a_sweep_shows_each_recipe_once(bench, capsys):
    sweep = ("seed=1,2", "tts.training.steps=64,128")
    bench.launch(**POD, experiment=SMOKE, overrides=(), sweep=sweep)
    assert capsys.readouterr().err.count("will run: rows") == 2


def test_a_job_resumes_on_the_same_hardware_and_is_told_how_to_on_other(tmp_path):
    start(fitted(SMOKE, "h100x32"), tmp_path, "tts", "asr")
    resume(fitted(SMOKE, "h100x32"), tmp_path)
    advice = [f"{name}.batch_multiple=4" for name in ("tokenizer", "tts", "asr")]
    with pytest.raises(UserError, match=f"to resume it, add {' '.join(advice)}; or else use"):
        resume(fitted(SMOKE, "h100x8"), tmp_path)
    resume(fitted(SMOKE, "h100x8", *advice), tmp_path)
    with pytest.raises(UserError, match=r"seed = 0, not 1; use another"):
        resume(fitted(SMOKE, "h100x32", "seed=1"), tmp_path)


def test_a_finished_stage_need_not_fit_the_new_hardware(bench):
    options = {"experiment": SMOKE, "overrides": ("tts.batch_multiple=1",), "dry_run": True}
    options |= {"target": "slurm", "hardware": "h100x16"}
    with pytest.raises(UserError, match=r"tts\.batch_multiple=2"):
        bench.launch(**options)
    (bench.workdir / "tts" / load_experiment(SMOKE)["tts"].output).mkdir(parents=True)
    assert bench.launch(**options) == 0


def test_a_folder_whose_rate_was_not_scaled_is_refused_with_what_to_pass(tmp_path):
    start(load_experiment(SMOKE, ["batch_multiple=4", "batch_scaling=steps"]), tmp_path, "tts")
    with pytest.raises(UserError, match=r"learning_rate = .* add batch_scaling=steps; or else"):
        resume(load_experiment(SMOKE, ["batch_multiple=4"]), tmp_path)
    advice = ["tokenizer.batch_multiple=4", "tts.batch_multiple=4", "batch_scaling=steps"]
    with pytest.raises(UserError, match=f"add {' '.join(advice)}; or else"):
        resume(fitted(SMOKE, "h100x16"), tmp_path)
    resume(load_experiment(SMOKE, ["batch_multiple=4", "batch_scaling=steps"]), tmp_path)
    resume(fitted(SMOKE, "h100x16", *advice), tmp_path)


def test_the_rule_without_scaling_shortens_a_gan_too():
    run = load_experiment(CODEC, ["batch_multiple=64", "batch_scaling=steps"]).resolved()
    assert run["codec"].training == replace(load_experiment(CODEC)["codec"].training, steps=8297)
