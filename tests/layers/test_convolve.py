import jax
import numpy as np
import pytest

from unistream_jax.layers.normed_conv import convolve


@pytest.mark.parametrize("seed", range(16))
def test_every_arrangement_gives_the_plain_convolution(seed):
    rng = np.random.default_rng(seed)
    axes, groups = "HW"[: 1 + seed % 2], int(rng.choice([1, 1, 2]))
    stride, dilation = rng.integers(1, 4, 2).tolist()
    taps = (*[3] * (len(axes) - 1), rng.integers(1, 12))
    kernel = rng.normal(size=(*taps, 3, groups * rng.choice([1, 8, 9]))).astype("f")
    x = rng.normal(size=(2, *rng.integers(33, 40, len(axes)), 3 * groups)).astype("f")
    ones = (1,) * (len(axes) - 1)
    expected = jax.lax.conv_general_dilated(
        x,
        kernel,
        (*ones, stride),
        "VALID",
        rhs_dilation=(dilation, *ones),
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=groups,
    )
    found = jax.jit(convolve, static_argnums=(2, 3))(x, kernel, stride, dilation)
    np.testing.assert_allclose(found, expected, atol=1e-4)
