"""Compares an imported model's outputs with those of transformers."""

import gc
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.layers.language_model import LanguageModel
from unistream_jax.registry import system_module
from unistream_jax.torch_models.reference import Reference
from unistream_jax.weights.converter import Converter
from unistream_jax.weights.exporting import export_to_transformers
from unistream_jax.weights.importing import fetch
from unistream_jax.weights.model_folder import ModelFolder

TOLERANCE = 1e-3  # A wrong weight gives errors near 1; rounding in a deep model, about 1e-5.
TEXT = "The quick brown fox jumps over the lazy dog."


def verify_import(folder: Path, source: str, converter: Converter) -> dict[str, float]:
    """Returns each module's relative error in fp32. The two models are never in memory together.

    A system's module `parity` adds its own outputs to the logits.
    """
    model = ModelFolder.open(folder, lazy=True)
    tokens = np.array([model.text.encode(TEXT)])
    parity = system_module(model.system, "parity") if model.system else None
    with tempfile.TemporaryDirectory() as scratch:
        if not converter.transformers_reads:
            export_to_transformers(model, Path(source := f"{scratch}/export"))
        reference = Reference(fetch(source))
        expected = {"logits": reference.logits(tokens)}
        expected |= parity.reference_outputs(reference, model) if parity else {}
    del reference
    gc.collect()
    network = LanguageModel(model.parts[converter.network])
    with jax.default_matmul_precision("highest"):
        weights = model.params[converter.network]
        found = {"logits": in_fp32(lambda p, x: network.with_params(p)(x), weights, tokens)}
        found |= parity.outputs(model) if parity else {}
    return {
        part: float(np.linalg.norm(found[part] - value) / np.linalg.norm(value))
        for part, value in expected.items()
    }


def in_fp32(function: Callable[..., PyTree], params: PyTree, inputs: PyTree) -> PyTree:
    """Returns `function(params, inputs)` on the host, with weights that may be on disk."""
    params = jax.tree.map(lambda x: jax.device_put(np.asarray(x, np.float32)), params)
    return jax.device_get(jax.jit(function)(params, inputs))
