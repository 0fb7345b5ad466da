"""The paper's experiments: lowered at full size, and run on toy checkpoints."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

from tests import foreign
from tests.conftest import ROOT
from unistream_jax import unistream
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.recipes.experiment import DryRun
from unistream_jax.recipes.overrides import apply_overrides, load_experiment
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.batches import typical_examples
from unistream_jax.unistream.feed import read_latents
from unistream_jax.unistream.layouts import FixedRatioLayout, Vocabulary
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.weights.import_export import open_checkpoint
from unistream_jax.weights.model_folder import ModelFolder

EVERY_PAPER = sorted(ROOT.glob("experiments/paper/*.py"))
PAPER = [path for path in EVERY_PAPER if not re.search("codec|flash|student", path.name)]


@pytest.mark.parametrize(("path", "platform"), [*zip(PAPER, ["tpu", "cuda"] * 3, strict=True)])
@pytest.mark.slow
def test_the_step_lowers_for_256_devices(path, platform):
    attention = "splash" if platform == "tpu" else "xla"
    experiment = load_experiment(path)
    name = experiment.stages[-1].model
    changes = [f"{name}.training.attention={attention}", f"{name}.training.precision=bfloat16"]
    run = DryRun(apply_overrides(experiment, [*changes, "batch_multiple=32"]).resolved())
    trainer, batch = run.experiment[name].dry_run(run, 256)
    text = trainer.trace(batch).lower(lowering_platforms=(platform,)).as_text()
    assert "mhlo.num_partitions = 256" in text and "tensor<28x1536x8960xf32>" in text
    assert ("tpu_custom_call" in text) == (platform == "tpu")
    for teacher in trainer.abstract_constants.values():
        assert teacher["embedding"].dtype == "bfloat16"


def test_the_six_runs_have_the_papers_settings_and_can_share_a_work_folder():
    stages = {}
    for stage in (stage for path in PAPER for stage in load_experiment(path).stages):
        assert stages.setdefault(stage.name, stage) == stage
    assert len(PAPER) == 6 and stages["fixed_ratio"].tts.layout.kind == "fixed_ratio"
    variants = [stages[f"unified{name}"] for name in ("_supervised", "", "_both_teachers")]
    assert [sorted(stage.teachers) for stage in variants] == [[], ["tts"], ["asr", "tts"]]
    for stage in variants:
        assert (stage.training.steps, stage.training.learning_rate) == (300_000, 1e-5)
        assert [(s.hours, s.repeats) for s in stage.asr.sources] == [
            (28_000, 1),
            (None, 1),
            (None, 2),
        ]


def test_training_reaches_every_distance_that_decoding_does():
    stages = [stage for path in PAPER for stage in load_experiment(path).training_stages]
    for task in {task for stage in stages for task in stage.tasks.values()}:
        layout = task.layout
        if isinstance(layout, FixedRatioLayout):  # It takes no more text than fits its window.
            assert layout.window <= task.row_length
            continue
        vocab = Vocabulary(PRESETS["1.5b"].special_tokens, TextTokenizer.of_size(1000))
        sequences = [x.sequence for x in typical_examples(layout, vocab, 200, task.row_length)]
        assert np.mean([len(x) > x.prefix + layout.window for x in sequences]) > 0.02


@pytest.mark.slow
def test_the_whole_recipe_runs_from_toy_checkpoints_and_exports_to_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    tts = foreign.vibevoice_tts()
    asr = foreign.vibevoice_asr(tts)
    for corpus in ("emilia", "gigaspeech", "librispeech"):
        store_utterances(hum_corpus(8, len(corpus)), tmp_path / "data" / corpus, 8)
    unified = "unified_both_teachers"
    changes = [
        f"data={tmp_path / 'data'}",
        f"vibevoice.source={foreign.save(tts, tmp_path / 'tts')}",
        f"vibevoice_asr.source={foreign.save(asr, tmp_path / 'asr')}",
        f"{unified}.lora.rank=2",
        *(
            f"{stage}.training.{x}"
            for stage in ("asr", "tts", unified)
            for x in ("steps=12", "learning_rate=1e-2")
        ),
        *(
            f"{task}.row_length=64"
            for task in ("asr.asr", "tts.tts", f"{unified}.asr", f"{unified}.tts")
        ),
        *(f"{stage}.tts.layout.voice_frames=4" for stage in ("tts", unified)),
        "tts.sampling.steps=2",
    ]
    experiment = load_experiment(ROOT / f"experiments/paper/{unified}.py", changes)
    run = run_experiment(experiment, tmp_path / "work")

    models = {
        name: ModelFolder.open(run.output(name)) for name in ("vibevoice", "asr", "tts", unified)
    }
    clip, tokenizer = DataSet(tmp_path / "data/emilia")["train"].audio(3), models["vibevoice"]
    padded = (
        np.pad(clip, (0, -len(clip) % 3200))[None] * 10 ** (-25 / 20) / np.sqrt(np.mean(clip**2))
    )
    module = tokenizer.parts["speech_tokenizer"].module()
    weights = tokenizer.params["speech_tokenizer"]
    offline = np.concatenate(
        jax.jit(lambda: apply_streaming(module, "encode", weights, {}, padded)[0])(), axis=-1
    )[0]
    np.testing.assert_allclose(
        read_latents(DataSet(run.output("tts_emilia"))["train"], 3), offline, atol=0.01
    )

    scales = {
        name: float(model.params["unistream"]["latent_scale"]) for name, model in models.items()
    }
    assert scales["asr"] == 1 != scales["vibevoice"] == scales[unified]
    for stage in ("asr", "tts", unified):
        first, last = map(
            json.loads, (run.folder(stage) / "metrics.jsonl").read_text().splitlines()
        )
        assert last["loss"] < first["loss"]
    assert {"asr_kd", "velocity_kd", "stop_kl"} < last.keys() and 0 < last["mfu"] < 1

    out = tmp_path / "exported"
    assert (
        main(["export", "--model", str(run.output("export_both_teachers")), "--out", str(out)]) == 0
    )
    loaded = transformers.VibeVoiceForConditionalGeneration.from_pretrained(out)
    merged, base = (
        models[name].params["unistream"]["backbone"]["layers"]["q_proj"]["kernel"]
        for name in (unified, "tts")
    )
    np.testing.assert_array_equal(
        loaded.model.language_model.layers[1].self_attn.q_proj.weight.detach().T, merged[1]
    )
    assert np.linalg.matrix_rank(merged[1] - base[1], tol=1e-5) == 2
    config = unistream.load(run.output(unified)).config
    assert open_checkpoint(str(out)).model.config(unistream.ModelConfig) == config

    asr.model.semantic_tokenizer_encoder.head.conv.bias += 1
    other = apply_overrides(
        experiment, [f"vibevoice_asr.source={foreign.save(asr, tmp_path / 'other')}"]
    )
    for stage in ("vibevoice_asr", "asr", unified, "export_both_teachers"):
        shutil.rmtree(run.folder(stage))
    with pytest.raises(UserError, match="different speech encoders"):
        run_experiment(other, run.workdir)
