"""The toy FlashTTS, trained a little longer: it must learn both hummed languages."""

import json
import shutil
from dataclasses import replace

import chex
import flax.linen as nn
import jax.numpy as jnp
import jiwer
import numpy as np
import optax
import pytest

import unistream_jax as us
from tests import foreign
from tests.conftest import ROOT
from unistream_jax import flashtts
from unistream_jax.audio.files import read_audio
from unistream_jax.audio.mel import token_count
from unistream_jax.cli.main import main
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.evaluation.models import HumRecognizer
from unistream_jax.flashtts.batches import TokenSplit
from unistream_jax.flashtts.tokenizer_stages import TokensStage
from unistream_jax.recipes.corpus_stages import HumCorpusStage
from unistream_jax.recipes.experiment import Experiment, Run
from unistream_jax.recipes.import_export import ImportStage
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.train.config import Training
from unistream_jax.weights.model_folder import ModelFolder

TOY = ROOT / "tests/flashtts/longer_toy.py"
pytestmark = pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")


@pytest.fixture(scope="module")
def toy(unistream, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("toy")
    quick = [
        f"{stage}.validation_batches=0"
        for stage in ("tokenizer", "language_model", "heads", "teacher", "student")
    ]
    result = unistream("train", TOY, "--workdir", workdir, *quick)
    assert result.returncode == 0, result.stderr.decode()
    return workdir


def test_it_hums_held_out_texts_with_several_tokens_a_pass(toy, capsys):
    command = f"eval tts --model {toy}/export/flashtts --data {toy}/corpus/data --judge hums"
    options = "--speakers none --quality none --protocol plain --pace 500 --json"
    assert main([*command.split(), *options.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    # The 80 texts have about 280 words. Without its language track, the model gets half wrong.
    assert result["wer"] < 10 and result["recordings_wer"] == 0
    assert result["tokens_per_pass"] > 1.5 and len(result["acceptance_by_head"]) == 3
    assert result["paced"]["first_packet_ms"] > result["paced"]["decoder_ms"] > 0


@pytest.mark.parametrize("name", ["tokenizer", "language_model", "teacher"])
def test_a_worker_builds_a_stages_own_batches(toy, name):
    run = Run(load_experiment(TOY), toy)
    stage = run.experiment[name]
    feed = stage.feed(run, stage.starting_point(run))
    with replace(feed, workers=1).batches(5, 8, lambda batch: batch) as batches:
        chex.assert_trees_all_equal(list(batches), list(feed.training[5:8]), strict=True)


def test_stored_mel_frames_give_the_same_batches_without_decoding(toy, tmp_path, monkeypatch):
    run = Run(load_experiment(TOY), toy)
    stage, start = run.experiment["tokenizer"], run.model("tokenizer")
    wanted, storing = stage.feed(run, start).training[3], replace(stage, mel_folder=str(tmp_path))
    storing.feed(run, start)
    monkeypatch.delattr("unistream_jax.audio.files.decode_flac")
    chex.assert_trees_all_equal(storing.feed(run, start).training[3], wanted, strict=True)


def test_the_language_decides_how_a_text_sounds(toy):
    model, rng = flashtts.load(toy / "export/flashtts"), np.random.default_rng(0)
    texts = [" ".join(rng.choice(["do", "re", "mi", "fa"], 4)) for _ in range(16)]
    for language, other in [("up", "down"), ("down", "up")]:
        clips = [model.synthesize(text, language=language) for text in texts]
        right, wrong = (HumRecognizer().transcribe(clips, [tag] * 16) for tag in (language, other))
        assert jiwer.wer(texts, right) < 0.15 and jiwer.wer(texts, wrong) > 0.5


@us.register_part("tests/language_head")
class LanguageHead(us.Head):
    @nn.compact
    def __call__(self, states):
        return nn.Dense(2, kernel_init=nn.initializers.zeros)(states)


def test_a_custom_head_survives_the_mtp_stage_and_the_export(toy, tmp_path):
    def language_loss(objective, params, batch, forward):
        logits = forward.heads["language"](forward.hidden_states["language_model"][-1])
        labels = jnp.maximum(batch.language - 1, 0)  # Row 0 stands for no language.
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return us.masked_term(losses, (batch.targets >= 0) & (batch.language > 0))

    experiment = load_experiment(TOY)
    short = {"training": us.Training(30, 8e-3), "validation_batches": 0}
    stage = replace(experiment["language_model"], name="probed", **short)
    stage = us.with_terms(stage, heads={"language": LanguageHead(64)}, language=language_loss)
    mtp = replace(experiment["heads"], name="probed_mtp", start="probed", **short)
    export = flashtts.ExportStage(name="probed_export", model="probed_mtp")
    experiment = replace(experiment, stages=(*experiment.stages, stage, mtp, export))
    run = us.run_experiment(experiment, shutil.copytree(toy, tmp_path / "work"))

    model = flashtts.load(run.output("probed_export"))
    assert model.config.draft_heads.heads == 3
    for label, language in enumerate(["up", "down"]):
        states = model.hidden_states("do re mi", language=language)
        assert len(states) == 2 and states[-1].shape[1] >= 6
        assert (model.heads["language"](states[-1]).argmax(axis=-1) == label).mean() > 0.9


def test_the_command_speaks_and_says_why_it_refuses(toy, tmp_path, capsys):
    out, folder = tmp_path / "a.wav", toy / "export/flashtts"
    command = ["speak", "--model", str(folder), "--text", "do re"]
    assert main([*command, "--language", "DOWN", "--out", str(out)]) == 0
    wanted = flashtts.load(folder).synthesize("do re", language="down")
    np.testing.assert_allclose(read_audio(out), wanted, atol=1e-3)
    for options, cause in {
        "--language fr": "unknown language 'fr'; this model has up, down",
        "--heads 4": "has 3 MTP head(s)",
        "--text-guidance 2": "is for another system",
        "--text ...": "no words to speak",
    }.items():
        assert main([*command, *options.split(), "--out", str(out)]) == 1
        assert cause in capsys.readouterr().err
    with pytest.raises(UserError, match="only a part of a FlashTTS model"):
        us.load(toy / "heads/model")


def test_tokens_made_elsewhere_are_checked_and_stored(tmp_path):
    corpus, outside = HumCorpusStage(utterances=4), tmp_path / "outside"
    outside.mkdir()
    split = DataSet(run_experiment(Experiment((corpus,)), tmp_path).output("corpus"))["train"]
    experiment = Experiment((corpus, TokensStage(tokenizer=None, outside=str(outside))))
    for label in split.labels:
        tokens = np.arange(token_count(label.samples) - 1) * 9
        np.savez(outside / label.id, tokens=tokens, speaker=np.ones((1, 192)))
    last = outside / f"{label.id}.npz"
    good = last.read_bytes()
    for wrong, cause in [
        (tokens[::2], "at 25 a second"),
        (tokens + 6561, "0..6560"),
        ([{}], "pickle"),
    ]:
        np.savez(last, tokens=np.array(wrong), speaker=np.ones(192))
        with pytest.raises(UserError, match=f"{label.id}.npz: .*{cause}"):
            run_experiment(experiment, tmp_path)
    last.write_bytes(good)
    stored = TokenSplit(DataSet(run_experiment(experiment, tmp_path).output("tokens"))["train"])
    assert (
        stored.tokens(3).tolist() == [*tokens, tokens[-1]] and len(stored.mel(3)) == len(tokens) + 1
    )


def test_the_language_model_starts_from_imported_qwen2_weights(toy, tmp_path):
    transformers = pytest.importorskip("transformers")
    qwen = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**foreign.TEXT_MODEL))
    source = foreign.save(foreign.randomized(qwen), tmp_path / "qwen")
    experiment = load_experiment(TOY)
    stage = replace(
        experiment["language_model"],
        name="adapted",
        model=None,
        backbone="qwen",
        max_text_tokens=24,
        training=Training(1, 1e-5),
        validation_batches=0,
    )
    stages = *experiment.stages[:3], ImportStage(name="qwen", source=str(source)), stage
    run = run_experiment(replace(experiment, stages=stages), shutil.copytree(toy, tmp_path / "w"))
    before, after = (ModelFolder.open(run.output(name)).params for name in ("qwen", "adapted"))
    for part in ("backbone", "embedding"):
        chex.assert_trees_all_close(
            after["flashtts"][part], before["language_model"][part], atol=1e-4
        )
