"""Counts the useful work in a batch, for speed figures that compare across implementations."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.rows import ACOUSTIC_DIM, SEMANTIC_DIM, Rows
from unistream_jax.data.sequence import Kind
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.losses.work import Work
from unistream_jax.models.unistream.config import UniStreamConfig
from unistream_jax.models.unistream.objective import UniStreamObjective


def batch_work(
    objective: UniStreamObjective, batch: Mapping[str, Rows], lora: bool = False
) -> Work:
    """FLOPs are those of matrix products: forward and backward, and each teacher's forward."""
    audio = tokens = positions = flops = jnp.zeros(())
    for task, rows in batch.items():
        audio += _count(rows.kinds == Kind.SPEECH) / FRAME_RATE
        tokens += _count(rows.segments > 0)
        positions += rows.segments.size
        adapted, rest = _forward_flops(objective.model.config, objective, task, rows, student=True)
        flops += (2 if lora else 3) * adapted + 3 * rest  # LoRA needs no gradient of those weights.
        if teacher := objective.teachers.get(task):
            flops += sum(_forward_flops(teacher.config, objective, task, rows, student=False))
    return Work(audio, tokens, positions, flops)


def _count(values: Array) -> Float[Array, ""]:
    return jnp.sum(values, dtype=jnp.float32)


def layer_weights(config: TransformerConfig) -> int:
    """The values in one layer's matrices."""
    return config.width * (
        2 * config.width + 2 * config.kv_heads * config.depth + 3 * config.hidden
    )


def _forward_flops(
    config: UniStreamConfig, objective: UniStreamObjective, task: str, rows: Rows, student: bool
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """In the weights that LoRA holds fixed, and elsewhere."""
    backbone, head, width = config.backbone, config.head, float(config.backbone.width)
    real, frames = rows.segments > 0, _count(rows.frame_mask)
    visible = jnp.minimum(rows.positions + 1, rows.prefix + objective.windows[task])
    logits = _count(rows.target_mask) * (config.vocabulary if task == "asr" else 2)
    if student and objective.diffusion.name_words:
        logits += frames * config.vocabulary
    adapted = _count(real) * float(backbone.layers * layer_weights(backbone)) + logits * width
    rest = (
        _count(real * visible) * 2 * width * backbone.layers
        + _count(rows.kinds != Kind.TOKEN) * width * (ACOUSTIC_DIM + width)
        + _count(rows.kinds == Kind.SPEECH) * width * (SEMANTIC_DIM + width)
    )
    if head:
        per_draw = (
            head.layers * 3 * (head.width + head.hidden) + 3 * head.width + 256 + 2 * ACOUSTIC_DIM
        )
        rest += frames * head.width * (width + objective.diffusion.draws * per_draw)
    return 2 * adapted, 2 * rest
