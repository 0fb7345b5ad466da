"""Every fused kernel against the plain one, on packed rows."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from unistream_jax.errors import UserError
from unistream_jax.layers.attention import attend, packed_visibility
from unistream_jax.layers.fused_attention import choose_kernel
from unistream_jax.train.config import Parallelism
from unistream_jax.train.mesh import make_mesh

LENGTH = 384


def inputs(cuts_by_row, dtype=np.float32):
    """Each row is cut into sequences, and ends in padding after its last cut."""
    places, rng = np.arange(LENGTH), np.random.default_rng(0)
    segments, positions = [], []
    for cuts in map(sorted, cuts_by_row):
        index = np.searchsorted(cuts, places, side="right")
        segments.append((index + 1) * (index < len(cuts)))
        positions.append((places - np.array([0, *cuts])[index]) * (index < len(cuts)))
    heads = (rng.normal(size=(len(segments), n, LENGTH, 64)).astype(dtype) for n in (4, 2, 2))
    return tuple(heads), np.array(segments), np.array(positions)


def result_and_gradients(kernel, heads, segments, positions, window=LENGTH):
    def loss(heads):
        view = packed_visibility(positions, segments, 0 * positions, window)
        result = attend(heads[0], None, *heads[1:], view, kernel) * (segments > 0)[:, None, :, None]
        return jnp.sin(result.astype(jnp.float32)).sum(), result

    return jax.grad(loss, has_aux=True)(heads)


compiled = jax.jit(result_and_gradients, static_argnums=(0, 4))
ROWS = [[100, 128, 300], [384], [5, 6, 257], []]


@settings(max_examples=20)
@given(st.lists(st.sets(st.integers(1, LENGTH), max_size=6), min_size=2, max_size=2))
def test_blocks_equal_the_reference_for_any_packing(cuts):
    batch = inputs(cuts)
    chex.assert_trees_all_close(compiled("blocks", *batch), compiled("xla", *batch), atol=1e-4)


def test_a_kernel_is_split_over_a_mesh():
    mesh, batch = make_mesh(Parallelism(fsdp=2, tensor=2)), inputs(ROWS)
    with jax.set_mesh(mesh):
        found = jax.device_get(compiled("blocks", *batch))
    chex.assert_trees_all_close(found, jax.device_get(compiled("xla", *batch)), atol=1e-4)


def test_splash_equals_the_reference_in_the_interpreter(monkeypatch):
    interpreted = functools.partial(splash.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash, "make_splash_mha_single_device", interpreted)
    batch = inputs(ROWS[:2])
    chex.assert_trees_all_close(compiled("splash", *batch), compiled("xla", *batch), atol=1e-4)


def test_the_call_to_cudnn_equals_the_reference(monkeypatch):
    """On a GPU it runs cuDNN; elsewhere, JAX's own implementation of the same call."""
    real = jax.nn.dot_product_attention
    if jax.default_backend() != "gpu":
        without = lambda *inputs, implementation, **options: real(*inputs, **options)  # noqa: E731
        monkeypatch.setattr(jax.nn, "dot_product_attention", without)
    batch = inputs(ROWS, jnp.bfloat16)
    found, expected = (jax.tree.leaves(compiled(kernel, *batch)) for kernel in ("cudnn", "xla"))
    for ours, plain in zip(found, expected, strict=True):
        ours, plain = np.float32(ours), np.float32(plain)
        assert np.linalg.norm(ours - plain) < 0.02 * np.linalg.norm(plain)


def test_a_kernel_that_would_be_wrong_is_never_used():
    queries = inputs(ROWS)[0][0]
    assert choose_kernel("auto", queries, windowed=False) == "blocks"
    assert choose_kernel("auto", queries, windowed=True) == "xla"
    assert choose_kernel("auto", queries[:, :, :100], windowed=False) == "xla"
    with pytest.raises(UserError, match="no longer than the layout's window"):
        compiled("splash", *inputs(ROWS), 100)
    with pytest.raises(UserError, match="needs bfloat16"):
        choose_kernel("cudnn", queries, windowed=False)
