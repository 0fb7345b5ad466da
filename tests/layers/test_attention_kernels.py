"""Every fused kernel against the plain one, on packed rows."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractDevice, AbstractMesh

from unistream_jax.errors import UserError
from unistream_jax.layers.attention import attend, packed_visibility
from unistream_jax.layers.flash_attention import Packing
from unistream_jax.layers.fused_attention import (
    choose_kernel,
    fused_attend,
    native_kernels,
    unmet_needs,
)
from unistream_jax.train.config import Parallelism
from unistream_jax.train.mesh import make_mesh

LENGTH = 384
WINDOWS = pytest.mark.parametrize("window", [LENGTH, 70])
ROWS = [[100, 128, 300], [384], [5, 6, 257], []]
needs_triton = pytest.mark.skipif(
    bool(unmet_needs("triton", jnp.zeros((1, 1, 128, 64), jnp.bfloat16), False)),
    reason="this JAX has no Triton back end",
)


def inputs(cuts_by_row, dtype=np.float32, prefixes=(9, 0, 140)):
    """Each row is cut into sequences, and ends in padding after its last cut."""
    places, rng = np.arange(LENGTH), np.random.default_rng(0)
    segments, positions = [], []
    for cuts in map(sorted, cuts_by_row):
        index = np.searchsorted(cuts, places, side="right")
        segments.append((index + 1) * (index < len(cuts)))
        positions.append((places - np.array([0, *cuts])[index]) * (index < len(cuts)))
    segments = np.array(segments)
    heads = (rng.normal(size=(len(segments), n, LENGTH, 64)).astype(dtype) for n in (4, 4, 2, 2))
    return tuple(heads), np.array(positions), segments, np.array(prefixes)[(segments + 2) % 3]


@functools.partial(jax.jit, static_argnums=(0, 1))
def result_and_gradients(kernel, window, heads, positions, segments, prefix):
    mask = packed_visibility(positions, segments, prefix, window)

    def loss(heads):
        queries, turned, keys, values = heads
        # As in the model, the prefix meets other queries only once the window is full.
        capped = jnp.where((positions > prefix + window)[:, None, :, None], turned, queries)
        rotated = [queries, capped][: 1 + mask.packing.windowed]
        if kernel == "xla":
            result = attend(queries, capped, keys, values, mask)
        else:
            result = fused_attend(kernel, rotated, keys, values, mask.packing)
        result *= (segments > 0)[:, None, :, None]
        return jnp.sin(result.astype(jnp.float32)).sum(), result

    return jax.grad(loss, has_aux=True)(heads)


def assert_equals_the_reference(kernel, window, batch):
    with jax.default_matmul_precision("highest"):
        found, expected = (result_and_gradients(k, window, *batch) for k in (kernel, "xla"))
    chex.assert_trees_all_close(jax.device_get(found), jax.device_get(expected), atol=1e-4)


PACKINGS = given(
    st.lists(st.sets(st.integers(1, LENGTH), max_size=6), min_size=2, max_size=2),
    st.tuples(*[st.integers(0, 150)] * 3),
)


@WINDOWS
@settings(max_examples=20)
@PACKINGS
def test_blocks_equal_the_reference_for_any_packing(window, cuts, prefixes):
    assert_equals_the_reference("blocks", window, inputs(cuts, prefixes=prefixes))


@needs_triton
@WINDOWS
@settings(max_examples=8)
@PACKINGS
@pytest.mark.slow
def test_triton_equals_the_reference_in_the_interpreter(window, cuts, prefixes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pallas, "pallas_call", functools.partial(pallas.pallas_call, interpret=True))
        for rows in (cuts, ROWS[:2]):
            assert_equals_the_reference("triton", window, inputs(rows, prefixes=prefixes))


@WINDOWS
def test_splash_equals_the_reference_in_the_interpreter(window, monkeypatch):
    interpreted = functools.partial(splash.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash, "make_splash_mha_single_device", interpreted)
    assert_equals_the_reference("splash", window, inputs(ROWS[:2]))


@settings(max_examples=30)
@PACKINGS
def test_the_blocks_that_are_visited_are_those_with_something_to_see(cuts, prefixes):
    _, positions, segments, prefix = inputs(cuts, prefixes=prefixes)
    mask = np.asarray(packed_visibility(positions, segments, prefix, 70).mask)
    mask = np.where(segments[..., None] > 0, mask, np.eye(LENGTH, dtype=bool))
    needed, visited = mask.reshape(2, 6, 64, 6, 64).any(axis=(2, 4)), False
    for seen in Packing(positions, segments, prefix, 70).key_ranges():
        start, stop = (np.asarray(x)[..., None] for x in seen.in_blocks(64))
        visited |= (start <= np.arange(6)) & (np.arange(6) < stop)
    np.testing.assert_array_equal(visited, needed)


@pytest.mark.cpu
def test_a_kernel_is_split_over_a_mesh():
    mesh, batch = make_mesh(Parallelism(fsdp=2, tensor=2)), inputs(ROWS)
    with jax.set_mesh(mesh):
        found = jax.device_get(result_and_gradients("blocks", 70, *batch))
    expected = jax.device_get(result_and_gradients("xla", 70, *batch))
    chex.assert_trees_all_close(found, expected, atol=1e-4)


GPU_KERNELS = pytest.mark.parametrize(("kernel", "window"), [("cudnn", LENGTH), ("triton", 70)])


def assert_near_the_reference_in_bf16(kernel, window):
    batch = inputs(ROWS, jnp.bfloat16)
    if unmet := unmet_needs(kernel, batch[0][0], window < LENGTH):
        pytest.skip(f"needs {unmet[0]}")
    both = (jax.tree.leaves(result_and_gradients(k, window, *batch)) for k in (kernel, "xla"))
    for found, expected in zip(*both, strict=True):
        found, expected = np.float32(found), np.float32(expected)
        assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)


@GPU_KERNELS
def test_the_real_gpu_kernels_are_near_the_reference_in_bf16(kernel, window):
    if kernel not in native_kernels(jax.default_backend()):
        pytest.skip("needs an NVIDIA GPU from Ampere on")
    assert_near_the_reference_in_bf16(kernel, window)


@GPU_KERNELS
@pytest.mark.cpu
def test_the_calls_of_the_gpu_kernels_are_right_on_stand_ins(kernel, window, monkeypatch):
    """Neither cuDNN nor Triton runs: XLA's attention takes cuDNN's call, and Pallas interprets."""
    real = jax.nn.dot_product_attention

    def stand_in(*heads, implementation, **options):
        """Sums in fp32, as cuDNN does. In bf16, JAX 0.11's own gradient is 7% off on a CPU."""
        assert implementation == "cudnn"
        return real(*map(jnp.float32, heads), **options).astype(heads[0].dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    interpreted = functools.partial(pallas.pallas_call, interpret=True)
    monkeypatch.setattr(pallas, "pallas_call", interpreted)
    assert_near_the_reference_in_bf16(kernel, window)


@needs_triton
@pytest.mark.parametrize(
    ("platform", "dtype", "kernel"),
    [
        ("cpu", "float32", "blocks"),
        ("gpu", "bfloat16", "triton"),
        ("gpu", "float32", "xla"),
        ("tpu", "bfloat16", "splash"),
    ],
)
def test_the_kernel_is_that_of_the_mesh_and_not_of_this_machine(platform, dtype, kernel):
    queries = jax.ShapeDtypeStruct((1, 4, 1024, 64), dtype)
    device = AbstractDevice("any", None, platform)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        assert {choose_kernel("auto", queries, windowed) for windowed in (False, True)} == {kernel}


def test_a_step_for_gpus_is_traced_without_triton_and_cudnn(monkeypatch):
    """`plan` does that in a plain install, whose JAX has neither."""
    queries = jax.ShapeDtypeStruct((1, 4, 1024, 64), "bfloat16")
    device = AbstractDevice("any", None, "gpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
        assert choose_kernel("auto", queries, windowed=False) == "xla"


def test_a_kernel_that_would_be_wrong_is_never_used():
    queries = inputs(ROWS)[0][0]
    assert choose_kernel("auto", queries[:, :, :100], windowed=False) == "xla"
    with pytest.raises(UserError, match="no longer than the layout's window"):
        choose_kernel("cudnn", queries.astype(jnp.bfloat16), windowed=True)
    with pytest.raises(UserError, match="needs bfloat16"):
        choose_kernel("cudnn", queries, windowed=False)
