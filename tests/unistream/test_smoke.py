"""`experiments/smoke.py` as a user runs it: the toy model must learn both tasks."""

import json
import re
import shutil
from dataclasses import replace

import chex
import jiwer
import numpy as np
import pytest

import unistream_jax as us
from tests.conftest import ROOT
from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.mel import clip_mel_magnitudes, compress
from unistream_jax.corpus.synthetic import PITCHES, RESONANCES, hum_words
from unistream_jax.data.shards import DataSet
from unistream_jax.evaluation.asr import evaluate_asr
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.unistream.batches import Source
from unistream_jax.unistream.layouts import FixedRatioLayout
from unistream_jax.unistream.stages import StudentStage
from unistream_jax.weights.model_folder import ModelFolder

RNG = np.random.default_rng(0)
HUMS = {(w, s): hum_words("x", [w], s, RNG).audio for w in RESONANCES for s in PITCHES}
TEXTS = ["fa re do mi re", "mi do", "do fa mi re fa do re mi", "re", "re mi fa"]


@pytest.fixture(scope="module")
def model(smoke):
    return us.load(smoke / "export/unistream")


def test_it_transcribes_held_out_audio_on_time(smoke, model):
    scores = evaluate_asr(model, DataSet(smoke / "corpus/data")["validation"])
    assert scores["wer"] < 10 and scores["words"] > 100
    assert 0.4 < scores["emission_delay_seconds"] < 0.75


def nearest_hums(audio):
    """Returns each frame's nearest template, as (word, speaker)."""

    def shapes(samples):
        log_mel = compress(clip_mel_magnitudes(normalize_loudness(samples)))
        loud = log_mel[log_mel.max(axis=1) > 2.5]
        return (loud - loud.mean(axis=1, keepdims=True)) / loud.std(axis=1, keepdims=True)

    templates = np.stack([shapes(hum).mean(axis=0) for hum in HUMS.values()])
    distances = np.linalg.norm(shapes(audio)[:, None] - templates, axis=-1)
    return [list(HUMS)[index] for index in distances.argmin(axis=1)]


def spoken_error_rate(model, speaker):
    voice = hum_words("x", ["mi", "do"], speaker, RNG).audio, 24000
    transcripts = []
    for text in TEXTS:
        words, _ = zip(*nearest_hums(model.synthesize(text, voice)), strict=True)
        steady = [w for i, w in enumerate(words) if words[i : i + 6] == (w,) * 6]
        transcripts.append(" ".join(w for i, w in enumerate(steady) if steady[i - 1 : i] != [w]))
    return 100 * jiwer.wer(TEXTS, transcripts)


@pytest.mark.parametrize("speaker", PITCHES)
def test_it_speaks_the_text_with_either_prompt(model, speaker):
    assert spoken_error_rate(model, speaker) < 20


def test_a_model_that_trains_at_higher_noise_follows_its_voice_prompt(smoke, tmp_path):
    """A model that ignored its prompt would have shares that sum to 1 over the two speakers."""
    experiment = load_experiment(ROOT / "experiments/smoke.py")
    stage = experiment["tts"]
    # Only at high noise must the head take the voice from its prompt, and not from its input.
    diffusion = replace(stage.diffusion, skew=4.0)
    stage = replace(stage, name="voiced", diffusion=diffusion, training=us.muon(300, 1.2e-2))
    stages = *experiment.stages, replace(stage, validation_batches=0)
    run = run_experiment(replace(experiment, stages=stages), shutil.copytree(smoke, tmp_path / "w"))
    model = us.load(run.output("voiced"))
    for speaker in PITCHES:
        voice = hum_words("x", ["mi", "do"], speaker, np.random.default_rng(1)).audio, 24000
        frames = [hum for text in TEXTS for hum in nearest_hums(model.synthesize(text, voice))]
        share = np.mean([found == speaker for _, found in frames])
        print(f"{speaker}: {share:.0%} of {len(frames)} frames")
        assert len(frames) > 200 and share > 0.8


def test_silence_transcribes_to_nothing(model):
    assert model.transcribe(np.zeros(30 * 24000), 24000) == []
    assert model.transcribe(RNG.normal(0, 0.002, 10 * 16000), 16000) == []


def test_the_work_folder_holds_logs_and_the_tokenizer_stayed_frozen(smoke):
    last = json.loads((smoke / "unified/metrics.jsonl").read_text().splitlines()[-1])
    terms = {"diffusion", "stop_ce", "asr_ce", "velocity_kd", "stop_kl", "asr_kd", "word_ce"}
    assert last["loss"] == pytest.approx(sum(last[name] for name in terms), rel=1e-4)
    assert {f"validation/{name}" for name in terms} < set(last)
    assert json.loads((smoke / "unified/rows.json").read_text())["tts from tts_latents"]["rows"] > 0
    first, final = (
        ModelFolder.open(smoke / name) for name in ("tokenizer/model", "export/unistream")
    )
    chex.assert_trees_all_equal(first.params["speech_tokenizer"], final.params["speech_tokenizer"])


def test_the_same_command_resumes_and_a_changed_one_is_refused(smoke, unistream, tmp_path):
    workdir = shutil.copytree(smoke, tmp_path / "copy")
    command = "train", "experiments/smoke.py", "--workdir", workdir
    for change in ("tts.training.steps=7", "seed=1", "corpus.utterances=9"):
        result = unistream(*command, change)
        (line,) = result.stderr.decode().splitlines()
        assert result.returncode == 1 and f"was made with {change.split('=')[0]} = " in line

    newest = max((workdir / "unified/checkpoints").iterdir(), key=lambda path: int(path.name))
    for folder in (workdir / "export", workdir / "unified/model", newest):
        shutil.rmtree(folder)
    log = unistream(*command).stderr.decode()
    assert "tts: already done" in log and "unified: resuming after step" in log
    weights = "export/unistream/model.safetensors"
    assert (workdir / weights).read_bytes() == (smoke / weights).read_bytes()


def test_stage_two_starts_from_the_tts_specialist_and_runs_without_teachers(
    smoke, unistream, tmp_path
):
    workdir = shutil.copytree(
        smoke, tmp_path / "w", ignore=shutil.ignore_patterns("unified", "export")
    )
    changes = (
        "asr_teacher=none",
        "tts_teacher=none",
        "training.steps=1",
        "validation_batches=0",
        "training.learning_rate=1e-6",
    )
    overrides = [f"unified.{change}" for change in changes]
    command = "train", "experiments/smoke.py", "--workdir", workdir, *overrides
    assert unistream(*command, JAX_DISABLE_MOST_OPTIMIZATIONS="1").returncode == 0
    logged = json.loads((workdir / "unified/metrics.jsonl").read_text())
    assert logged["loss"] == pytest.approx(
        sum(logged[name] for name in ("diffusion", "stop_ce", "asr_ce", "word_ce"))
    )
    specialist, unified = (
        ModelFolder.open(workdir / name / "model") for name in ("tts", "unified")
    )
    chex.assert_trees_all_close(unified.params, specialist.params, atol=1e-5)


def test_the_fixed_ratio_layout_trains_under_pmap_with_the_manuals_own_loss(smoke, tmp_path):
    manual, example = (ROOT / "docs/training.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example)
    experiment = load_experiment(ROOT / "experiments/smoke.py", ["parallelism.pmap=true"])
    unified = experiment["unified"]
    changes = {
        "name": "custom",
        "tts": replace(unified.tts, layout=FixedRatioLayout(tokens=3, frames=4, voice_frames=4)),
        "tts_teacher": None,
        "asr_teacher": None,
        "training": replace(unified.training, steps=20, log_every=10),
    }
    stage = example["with_my_loss"](replace(unified, **changes))
    workdir = shutil.copytree(smoke, tmp_path / "copy")
    run = run_experiment(replace(experiment, stages=(*experiment.stages, stage)), workdir)
    lines = (workdir / "custom/metrics.jsonl").read_text().splitlines()
    first, *_, last = map(json.loads, lines)
    assert last["loss"] < first["loss"] and last["state_size"] < first["state_size"]
    assert us.load(run.output("custom")).config.tts == changes["tts"].layout


def test_the_student_speaks_the_text_in_two_steps_from_one_branch(smoke, model, tmp_path):
    experiment = load_experiment(ROOT / "experiments/smoke.py")
    training = replace(experiment["tts"].training, steps=120, learning_rate=3e-3)
    stage = StudentStage(
        sources=(Source("tts_latents"),),
        rows=8,
        row_length=64,
        draws=1,
        training=training,
        validation_batches=0,
    )
    workdir = shutil.copytree(smoke, tmp_path / "copy")
    run = run_experiment(replace(experiment, stages=(*experiment.stages, stage)), workdir)
    chex.assert_trees_all_equal(
        *(ModelFolder.open(run.output(name)).params["unistream"] for name in ("student", "unified"))
    )
    student = us.load(run.output("student"))
    assert spoken_error_rate(student, "high") < 25
    assert student.speak()._pool._state.hidden.shape[0] == 1 and student.sampling.steps == 2
    with pytest.raises(us.UserError, match="guidance built in"):
        student.speak(sampling=replace(student.sampling, text_guidance=9))
