"""Losses on next-token distributions: the transcript, and whether speech goes on."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from unistream_jax.losses.term import Term, masked_term


def asr_cross_entropy(
    logits: Float[Array, "*batch vocabulary"],
    targets: Int[Array, "*batch"],
    mask: Bool[Array, "*batch"],
) -> Term:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets)
    return masked_term(losses, mask)


def asr_distillation(
    student: Float[Array, "*batch vocabulary"],
    teacher: Float[Array, "*batch vocabulary"],
    mask: Bool[Array, "*batch"],
) -> Term:
    """KL(teacher || student) between two sets of logits. The teacher gets no gradient."""
    log_student = jax.nn.log_softmax(student.astype(jnp.float32))
    log_teacher = jax.lax.stop_gradient(jax.nn.log_softmax(teacher.astype(jnp.float32)))
    return masked_term(jnp.sum(jnp.exp(log_teacher) * (log_teacher - log_student), -1), mask)


def stop_cross_entropy(
    logits: Float[Array, "*batch 2"], ends: Bool[Array, "*batch"], mask: Bool[Array, "*batch"]
) -> Term:
    """A two-way softmax over (continue, end)."""
    return asr_cross_entropy(logits, ends.astype(jnp.int32), mask)


def stop_distillation(
    student: Float[Array, "*batch 2"],
    teacher: Float[Array, "*batch 2"],
    mask: Bool[Array, "*batch"],
) -> Term:
    """The paper's stop-KL: KL(teacher || student) over (continue, end)."""
    return asr_distillation(student, teacher, mask)


def token_errors(
    logits: Float[Array, "*batch vocabulary"],
    targets: Int[Array, "*batch"],
    mask: Bool[Array, "*batch"],
) -> Term:
    """The share of wrong first choices. It has no gradient and is only logged."""
    return masked_term(jnp.argmax(logits, axis=-1) != targets, mask)
