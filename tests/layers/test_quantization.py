import jax
import numpy as np
import pytest

from unistream_jax.layers.dense import InferenceKernel


@pytest.mark.parametrize("batch", [1, 2, 65])
@pytest.mark.parametrize("kind, error", [("float32", 1e-5), ("bfloat16", 5e-3), ("int8", 1e-2)])
def test_every_route_gives_the_product(batch, kind, error):
    rng = np.random.default_rng(batch)
    x, rows = (rng.standard_normal(shape, np.float32) for shape in [(batch, 512), (1024, 512)])
    kernel = InferenceKernel.of(rows, jax.numpy.dtype(kind))
    assert kernel.rows.dtype == kind
    found, exact = jax.jit(InferenceKernel.project)(kernel, x), x @ rows.T
    assert np.linalg.norm(found - exact) < error * np.linalg.norm(exact)
