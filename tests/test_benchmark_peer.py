"""The PyTorch peer must do the work that it is timed against."""

import importlib

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.conftest import ROOT
from tests.toys import random_weights
from tests.unistream import toys
from unistream_jax.unistream.converter import VibeVoiceConverter
from unistream_jax.unistream.model import HeadConfig, UniStream, UniStreamConfig
from unistream_jax.unistream.objective import UniStreamObjective

torch = pytest.importorskip("torch")


def test_the_peer_gives_the_same_losses_on_the_same_utterances(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/benchmarks")
    peer, shared = map(importlib.import_module, ("train_torch", "train_workload"))
    config = UniStreamConfig(toys.NETWORK.backbone, HeadConfig(32, 96, 1)).for_text_tokens(50)
    monkeypatch.setitem(shared.SIZES, "test", config)
    workload, model = shared.Workload("test", rows=24, row_length=128, steps=1), UniStream(config)
    weights = [random_weights(model.init_params, seed) for seed in (0, 1)]
    networks = []
    links = VibeVoiceConverter("transformers_tts", tts=True).links({"unistream": config})
    for params in weights:
        params.update(latent_scale=np.float32(1), latent_bias=np.float32(0))
        flat, tensors = flatten_dict({"unistream": params}, sep="/"), {}
        for name, link in links.items():
            tensors |= {} if "latent_" in name else link.exported(flat[name])
        networks.append(peer.Network(config).requires_grad_(False))
        networks[-1].load_state_dict(
            {n.removeprefix("model."): torch.tensor(np.asarray(x)) for n, x in tensors.items()}
        )

    tasks = ("asr", "tts")
    objective = UniStreamObjective(
        model, dict.fromkeys(tasks, 128), 0.0, teachers=dict.fromkeys(tasks, model)
    )
    batch = {task: workload.task(task)[1][0] for task in tasks}
    terms = jax.jit(objective.__call__)(
        weights[0], dict.fromkeys(tasks, weights[1]), batch, jax.random.key(0)
    )
    torch.manual_seed(0)
    names = {"asr": ["asr_ce", "asr_kd"], "tts": ["diffusion", "velocity_kd", "stop_ce", "stop_kl"]}
    for task in tasks:
        (padded,) = peer.bucketed(workload.task(task)[0], 1)
        peer_terms = getattr(peer.Objective(latent_noise=0.0), task)(padded, *networks)
        for name, value in zip(names[task], peer_terms, strict=True):
            noisy = name in ("diffusion", "velocity_kd")  # Each side draws its own noise.
            assert float(value) == pytest.approx(
                float(terms[name].mean), rel=0.02 if noisy else 1e-4
            ), name


def test_the_speedup_is_over_the_newest_rows_of_the_faster_peer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/benchmarks")
    speeds = [("torch-compile", 900), ("jax", 300), ("torch-eager", 100), ("torch-compile", 200)]
    rows = [{"stage": "asr", "variant": v, "tokens_per_s": n, "mfu": 0.6} for v, n in speeds]
    own, eager, compiled = importlib.import_module("train").with_speedups(rows)
    assert (own["speedup"], eager["mfu"], compiled["mfu"]) == (1.5, 0.2, 0.4)
