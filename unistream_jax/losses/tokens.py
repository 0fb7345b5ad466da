"""Losses on next-token distributions: the transcript, and whether speech goes on."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from unistream_jax.losses.term import Mask, Term, assert_shape, masked_term

Logits = Float[Array, "*batch vocabulary"]
StopLogits = Float[Array, "*batch 2"]


def asr_cross_entropy(logits: Logits, targets: Int[Array, "*batch"], mask: Mask) -> Term:
    """Returns the cross-entropy of the target tokens, in fp32."""
    assert_shape(logits.shape[:-1], targets)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets)
    return masked_term(losses, mask)


def asr_distillation(student: Logits, teacher: Logits, mask: Mask) -> Term:
    """Returns KL(teacher || student) between two sets of logits. The teacher gets no gradient."""
    assert_shape(student.shape, teacher)
    log_student = jax.nn.log_softmax(student.astype(jnp.float32))
    log_teacher = jax.lax.stop_gradient(jax.nn.log_softmax(teacher.astype(jnp.float32)))
    return masked_term(jnp.sum(jnp.exp(log_teacher) * (log_teacher - log_student), -1), mask)


def stop_cross_entropy(logits: StopLogits, ends: Mask, mask: Mask) -> Term:
    """Returns the cross-entropy of a two-way softmax over (continue, end)."""
    assert_shape((..., 2), logits)
    return asr_cross_entropy(logits, ends.astype(jnp.int32), mask)


def stop_distillation(student: StopLogits, teacher: StopLogits, mask: Mask) -> Term:
    """Returns the paper's stop-KL, which is KL(teacher || student) over (continue, end)."""
    assert_shape((..., 2), student)
    return asr_distillation(student, teacher, mask)


def token_errors(logits: Logits, targets: Int[Array, "*batch"], mask: Mask) -> Term:
    """Returns the top-1 error rate, which has no gradient and is only logged."""
    assert_shape(logits.shape[:-1], targets)
    return masked_term(jnp.argmax(logits, axis=-1) != targets, mask)
