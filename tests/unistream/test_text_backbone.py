"""Real weights: SmolLM2-135M-Instruct, from the hub."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.conftest import ROOT
from unistream_jax.layers.language_model import LanguageModel
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.weights.import_export import open_checkpoint
from unistream_jax.weights.model_folder import ModelFolder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    open_checkpoint(NAME).model.save(folder)
    return folder


def test_it_gives_transformers_logits_and_greedy_text(imported):
    folder = ModelFolder.open(imported)
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), folder.params["language_model"])
    model, prompt = LanguageModel(folder.parts["language_model"]), "The capital of France is"
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(prompt).input_ids
    assert tokens == folder.text.encode(prompt)
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expected = reference.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)[
        0
    ].tolist()
    reference_logits = reference(torch.tensor([expected])).logits[0].detach().numpy()

    @jax.jit
    def prefill(params, token, cache):
        bound = model.with_params(params)
        hidden, cache = bound.prefill(bound.embed_tokens(token), jnp.ones(1, int), cache, 32)
        return bound.text_logits(hidden)[0], cache

    cache, logits = empty_cache(model.config.backbone, jnp.zeros(1, int), 32, jnp.float32), []
    for index in range(len(expected)):
        if index == len(tokens):
            tokens.append(int(logits[-1].argmax()))
        result, cache = prefill(params, np.array([[tokens[index]]]), cache)
        logits.append(result)
    assert tokens == expected and "Paris" in " ".join(folder.text.decode_words(tokens))
    assert np.linalg.norm(np.stack(logits) - reference_logits) < 1e-4 * np.linalg.norm(
        reference_logits
    )


def test_it_trains_as_the_backbone_of_both_tasks(imported, smoke, unistream, tmp_path):
    workdir = shutil.copytree(
        smoke, tmp_path / "w", ignore=shutil.ignore_patterns("unified", "export")
    )
    (tmp_path / "e.py").write_text(
        EXPERIMENT.format(smoke=str(ROOT / "experiments/smoke.py"), source=str(imported))
    )
    result = unistream("train", tmp_path / "e.py", "--workdir", workdir)
    assert result.returncode == 0, result.stderr.decode()
    first, *_, last = map(json.loads, (workdir / "adapted/metrics.jsonl").read_text().splitlines())
    assert last["asr_ce"] < 0.6 * first["asr_ce"] and last["loss"] < first["loss"]
    trained, base = (
        ModelFolder.open(path, lazy=True) for path in (workdir / "adapted/model", imported)
    )
    table = np.asarray(trained.params["unistream"]["embedding"])
    old = base.params["language_model"]["embedding"]
    assert len(table) > trained.parts["unistream"].special_tokens.last > old.shape[0]
    np.testing.assert_array_equal(table[: old.shape[0]], np.asarray(old, np.float32))


EXPERIMENT = """
from dataclasses import replace
import unistream_jax as us
from unistream_jax.unistream import HeadConfig, UniStreamStage

def experiment():
    smoke = us.load_experiment({smoke!r})
    asr, tts = (replace(task, rows=1, row_length=48) for task in smoke["unified"].tasks.values())
    adapted = UniStreamStage(
        name="adapted", start="tokenizer", backbone="text", head=HeadConfig(64, 64, 1), asr=asr,
        tts=tts, lora=us.Lora(4), training=us.Training(10, 2e-3, remat="none", log_every=3),
        validation_batches=0,
    )
    text = us.ImportStage(name="text", source={source!r})
    return us.Experiment((*smoke.stages[:4], text, adapted), max_rejected_share=0.5)
"""
