"""Each of these calls would broadcast, or pick the wrong axis, and return a wrong loss."""

import jax
import jax.numpy as jnp
import pytest

from unistream_jax.losses import adversarial, codec, diffusion, mean_flow, tokens
from unistream_jax.losses.codec import absolute_error, ctc_loss, latent_kl
from unistream_jax.losses.term import masked_term, row_means


def f(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def b(*shape):
    return jax.ShapeDtypeStruct(shape, bool)


def mean_flow_loss(z, v, r, t, mask):
    return mean_flow.mean_flow_loss(lambda z, r, t: z * (t - r), z, v, r, t, mask)


# A loss, arguments that fit it, and the position and shape of an argument that does not.
CASES = [
    (masked_term, [f(4, 4), b(4, 4)], 1, b(4)),
    (masked_term, [f(4), b(4)], 0, f(4, 1)),
    (masked_term, [f(), b()], 0, f(4)),
    (row_means, [f(4, 2), f(4)], 1, f(2, 4)),
    (tokens.asr_cross_entropy, [f(4, 4, 9), i(4, 4), b(4, 4)], 1, i(4, 1)),
    (tokens.asr_cross_entropy, [f(4, 4, 9), i(4, 4), b(4, 4)], 2, b(4, 1)),
    (tokens.asr_distillation, [f(4, 9), f(4, 9), b(4)], 1, f(1, 9)),
    (tokens.stop_cross_entropy, [f(4, 2), b(4), b(4)], 0, f(4, 1)),
    (tokens.stop_distillation, [f(4, 2), f(4, 2), b(4)], 1, f(4, 1)),
    (tokens.token_errors, [f(4, 4, 9), i(4, 4), b(4, 4)], 1, i(4)),
    (diffusion.diffusion_loss, [f(4, 4, 3), f(4, 1, 3), b(4)], 1, f(4, 3)),
    (diffusion.velocity_distillation, [f(4, 2, 3), f(4, 2, 3), b(4)], 1, f(4, 1, 3)),
    (mean_flow.flow_matching_loss, [f(4, 3), f(4, 3), b(4)], 1, f(4, 1)),
    (mean_flow_loss, [f(4, 4), f(4, 4), f(4, 1), f(1, 1), b(4)], 2, f(4)),
    (mean_flow.FlowTimes().__call__, [f(4, 5)], 0, f(4, 8)),
    (absolute_error, [f(4, 3), f(4, 3), b(4)], 1, f(3)),
    (latent_kl, [f(4, 4, 3), b(4, 4)], 1, b(4)),
    (ctc_loss, [f(4, 6, 9), i(4, 2), i(4), b(4)], 3, b(1)),
    (codec.mel_loss, [f(4, 6, 3), f(4, 6, 3)], 1, f(4, 1, 3)),
    (codec.vq_loss, [f(4, 6, 3), f(4, 6, 3)], 1, f(6, 3)),
    (codec.segment_consistency, [f(4, 3), f(4, 3)], 1, f(3)),
    (codec.speaker_contrast, [f(4, 3), i(4)], 1, i(1)),
    (codec.speaker_swap_loss, [f(4, 3), f(4, 3), b(4)], 1, f(1, 3)),
    (codec.content_swap_loss, [f(4, 6, 3), f(4, 6, 3), b(4)], 1, f(4, 1, 3)),
    (codec.cycle_mel_loss, [f(4, 6, 3), f(4, 6, 3), b(4)], 1, f(4, 6, 1)),
    (adversarial.feature_matching, [[[f(4, 3)]], [[f(4, 3)]]], 1, [[f(4, 1)]]),
    (adversarial.discriminator_loss, [[[f(4, 3)]], [[f(4, 3)]]], 1, [[f(2, 3)]]),
]


@pytest.mark.parametrize(("loss", "arguments", "position", "wrong"), CASES)
def test_a_mismatched_shape_is_refused(loss, arguments, position, wrong):
    jax.eval_shape(loss, *arguments)
    with pytest.raises(AssertionError, match="assert_shape failed"):
        jax.eval_shape(loss, *arguments[:position], wrong, *arguments[position + 1 :])
