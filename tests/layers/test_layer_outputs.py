"""A model that is bound with `record=True` gives every layer's output."""

import functools
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from tests.toys import random_weights
from unistream_jax.layers.attention import packed_visibility
from unistream_jax.layers.execution import Execution
from unistream_jax.layers.language_model import LanguageModel, LanguageModelConfig
from unistream_jax.layers.transformer import TransformerConfig

BACKBONE = TransformerConfig(layers=2, width=16, heads=2, kv_heads=1, hidden=24)
PARAMS = random_weights(LanguageModelConfig(BACKBONE, vocabulary=5).init_params)
SHAPES = [(2, 6), (4, 3)]
INPUTS = [np.random.default_rng(0).normal(size=(*s, 16)).astype(np.float32) for s in SHAPES]
POSITIONS = [np.tile(np.arange(length), (rows, 1)) for rows, length in SHAPES]
MASKS = [packed_visibility(p, 0 * p, 0 * p, 8) for p in POSITIONS]


def backbone(params, record=False, remat="none", **changes):
    config = LanguageModelConfig(replace(BACKBONE, **changes), vocabulary=5)
    return LanguageModel(config, execution=Execution(remat)).with_params(params, record).backbone


def normed_prefixes(params):
    """Returns, for each batch, the outputs of the models with the first one and two layers."""

    def first(count, x, mask):
        layers = jax.tree.map(lambda weights: weights[:count], params["backbone"]["layers"])
        cut = params | {"backbone": params["backbone"] | {"layers": layers}}
        return backbone(cut, layers=count)(x, mask)

    return [[first(n, *batch) for n in (1, 2)] for batch in zip(INPUTS, MASKS, strict=True)]


def with_gradients(outputs):
    def loss(params):
        found = outputs(params)
        return sum(jax.numpy.sin(x).sum() for x in jax.tree.leaves(found)), found

    return jax.jit(jax.grad(loss, has_aux=True))(PARAMS)


expected = functools.cache(lambda: with_gradients(normed_prefixes))


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize("unroll", [False, True])
def test_layer_outputs_and_their_gradients_are_those_of_shorter_models(unroll, remat, together):
    def recorded(params):
        model, outputs = backbone(params, True, remat, unroll=unroll), []
        if together:
            model.together(INPUTS, MASKS)
            outputs = model.layer_outputs(MASKS)
        else:
            for x, mask in zip(INPUTS, MASKS, strict=True):  # The second call replaces the first.
                model(x, mask)
                outputs += model.layer_outputs([mask])
        return jax.tree.map(model.norm, outputs)

    chex.assert_trees_all_close(with_gradients(recorded), expected(), atol=1e-4, rtol=1e-4)


def test_separate_layers_record_like_stacked_ones():
    own = dict(PARAMS["backbone"])
    stacked = own.pop("layers")
    own |= {f"layer_{n}": jax.tree.map(lambda x, n=n: x[n], stacked) for n in range(2)}
    model = backbone(PARAMS | {"backbone": own}, record=True)
    model.together(INPUTS, MASKS)
    found = jax.tree.map(model.norm, model.layer_outputs(MASKS))
    chex.assert_trees_all_close(found, expected()[1], atol=1e-4)


def test_without_record_nothing_is_kept():
    model = backbone(PARAMS)
    traced = jax.make_jaxpr(lambda x: backbone(PARAMS)(x, MASKS[0]))(INPUTS[0])
    (scan,) = (step for step in traced.eqns if step.primitive.name == "scan")
    assert [x.aval.shape for x in scan.outvars] == [INPUTS[0].shape]
    with pytest.raises(ValueError, match="record=True"):
        model.layer_outputs(MASKS[:1])
