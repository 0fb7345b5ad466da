"""Uni-Stream's training objective: supervised terms, and distillation from the specialists."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.packing import NO_TARGET
from unistream_jax.layers.attention import AttentionMask, packed_visibility
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.losses.diffusion import diffusion_loss, velocity_distillation
from unistream_jax.losses.term import Term, sum_over_chunks
from unistream_jax.losses.tokens import (
    asr_cross_entropy,
    asr_distillation,
    stop_cross_entropy,
    stop_distillation,
    token_errors,
)
from unistream_jax.losses.work import Work
from unistream_jax.schema import require_positive
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.unistream.batches import Rows
from unistream_jax.unistream.diffusion import TIMES, add_noise
from unistream_jax.unistream.layouts import Kind
from unistream_jax.unistream.model import UniStream, UniStreamConfig

_LOGITS_PER_ROW_AND_CHUNK = 1 << 24


@dataclass(frozen=True)
class DiffusionTraining:
    draws: int = 4  # Noise draws per frame.
    skew: float = 1.0  # Times are 1000 * uniform^(1 / skew): above 1 favours high noise.
    # Two aids for a model that starts from nothing; the paper, which fine-tunes, has neither.
    feedback_noise: float = 0.0  # Up to this share of each frame that it reads is noise.
    name_words: bool = False  # Adds `word_ce`: the text head names the word being spoken.

    def __post_init__(self) -> None:
        require_positive(self, "draws", "skew")


class Pass(NamedTuple):
    """A bound model, and its teacher-forced states."""

    model: UniStream
    hidden: Float[Array, "rows length width"]


@dataclass(frozen=True)
class UniStreamObjective:
    """Maps a batch of `asr` and `tts` rows to named terms. Teachers are keyed by task too."""

    model: UniStream
    windows: Mapping[str, int]
    latent_noise: float
    diffusion: DiffusionTraining = DiffusionTraining()
    teachers: Mapping[str, UniStream] = field(default_factory=dict)

    def __call__(
        self, params: PyTree, teacher_params: PyTree, batch: Mapping[str, Rows], key: PRNGKeyArray
    ) -> dict[str, Term]:
        student = self.model.with_params(params)
        sampled = {task: self.sample_latents(rows, key) for task, rows in batch.items()}
        inputs = dict(sampled)
        if "tts" in inputs and self.diffusion.feedback_noise:
            inputs["tts"] = self._noisy_feedback(inputs["tts"], key)
        read = [_backbone_input(student, rows, self.windows[task]) for task, rows in inputs.items()]
        states = student.backbone.together(*zip(*read, strict=True))
        terms: dict[str, Term] = {}
        for task, hidden in zip(inputs, states, strict=True):
            passes = [Pass(student, hidden)]
            if task in self.teachers:
                teacher = self.teachers[task].with_params(teacher_params[task])
                with jax.named_scope(f"{task}_teacher"):
                    theirs = hidden_states(teacher, inputs[task], self.windows[task])
                passes.append(Pass(teacher, theirs))
            task_terms = self.asr_terms if task == "asr" else self.tts_terms
            with jax.named_scope(f"{task}_loss"):
                terms |= task_terms(sampled[task], key, *passes)
        return terms

    def states(
        self, params: PyTree, batch: Mapping[str, Rows], task: str
    ) -> Float[Array, "rows length width"]:
        """One task's teacher-forced states, for a loss of your own."""
        return hidden_states(self.model.with_params(params), batch[task], self.windows[task])

    def sample_latents(self, rows: Rows, key: PRNGKeyArray) -> Rows:
        """Replaces each posterior mean with a sample."""
        key = jax.random.fold_in(key, 0)
        spread = keyed_noise(key, rows.examples, jnp.full_like(rows.positions, -1), (1,))
        noise = keyed_noise(key, rows.examples, rows.positions, (ACOUSTIC_DIM,))
        return rows._replace(acoustic=rows.acoustic + self.latent_noise * spread * noise)

    def asr_terms(
        self, rows: Rows, key: PRNGKeyArray, student: Pass, teacher: Pass | None = None
    ) -> dict[str, Term]:
        def chunk_terms(chunk: PyTree) -> dict[str, Term]:
            hidden, teacher_hidden, targets, mask = chunk
            logits = student.model.text_logits(hidden)
            terms = {
                "asr_ce": asr_cross_entropy(logits, targets, mask),
                "asr_token_errors": token_errors(logits, targets, mask),
            }
            if teacher:
                teacher_logits = teacher.model.text_logits(teacher_hidden)
                terms["asr_kd"] = asr_distillation(logits, teacher_logits, mask)
            return terms

        states = (each and take(each.hidden, rows.target_slots) for each in (student, teacher))
        return _in_chunks(student.model, chunk_terms, (*states, rows.targets, rows.target_mask))

    def tts_terms(
        self, rows: Rows, key: PRNGKeyArray, student: Pass, teacher: Pass | None = None
    ) -> dict[str, Term]:
        slots = rows.frame_slots
        draws = keyed_noise(
            jax.random.fold_in(key, 1),
            take(rows.examples, slots),
            take(rows.positions, slots),
            (self.diffusion.draws, ACOUSTIC_DIM + 1),
        )
        uniform = jax.scipy.special.ndtr(draws[..., -1]) ** (1 / self.diffusion.skew)
        times = jnp.minimum(uniform * TIMES, TIMES - 1).astype(jnp.int32)
        clean = student.model.scale_latents(take(rows.acoustic, slots))[:, :, None]
        predicted = student.model.diffusion_head.config.prediction
        noisy, target = add_noise(clean, draws[..., :-1], times, predicted)

        def predict(model: UniStream, hidden: Array) -> tuple[Array, Array, Array]:
            # A frame is conditioned on the position before it; its own would show the answer.
            condition = take(hidden, jnp.maximum(slots - 1, 0))
            stop = model.stop_logits(take(hidden, rows.target_slots))
            return model.diffusion_head(noisy, condition[:, :, None], times), stop, condition

        prediction, stop, condition = predict(*student)
        ends = rows.targets == student.model.config.special_tokens.speech_end
        terms = {
            "diffusion": diffusion_loss(prediction, target, rows.frame_mask),
            "stop_ce": stop_cross_entropy(stop, ends, rows.target_mask),
        }
        if self.diffusion.name_words:
            terms |= _word_terms(student.model, condition, rows.frame_tokens)
        if teacher:
            teacher_prediction, teacher_stop, _ = predict(*teacher)
            terms["velocity_kd"] = velocity_distillation(
                prediction, teacher_prediction, rows.frame_mask
            )
            terms["stop_kl"] = stop_distillation(stop, teacher_stop, rows.target_mask)
        return terms

    def _noisy_feedback(self, rows: Rows, key: PRNGKeyArray) -> Rows:
        """A model's own frames are less sharp than real ones; this teaches it to trust the text."""
        features = jnp.concatenate([rows.acoustic, rows.semantic], axis=-1)
        shape = (features.shape[-1] + 1,)
        noise = keyed_noise(jax.random.fold_in(key, 2), rows.examples, rows.positions, shape)
        share = self.diffusion.feedback_noise * jax.scipy.special.ndtr(noise[..., -1:])
        mixed = features + share * (noise[..., :-1] - features)
        return rows._replace(acoustic=mixed[..., :ACOUSTIC_DIM], semantic=mixed[..., ACOUSTIC_DIM:])


def hidden_states(model: UniStream, rows: Rows, window: int) -> Float[Array, "rows length width"]:
    """The teacher-forced states of a bound model, after its final norm."""
    return model.backbone(*_backbone_input(model, rows, window))


def _backbone_input(
    model: UniStream, rows: Rows, window: int
) -> tuple[Float[Array, "rows length width"], AttentionMask]:
    inputs = model.embed(rows.tokens, rows.kinds, rows.acoustic, rows.semantic)
    return inputs, packed_visibility(rows.positions, rows.segments, rows.prefix, window)


def _word_terms(
    model: UniStream, states: Float[Array, "rows frames width"], tokens: Int[Array, "rows frames"]
) -> dict[str, Term]:
    def chunk_terms(chunk: PyTree) -> dict[str, Term]:
        hidden, targets, mask = chunk
        return {"word_ce": asr_cross_entropy(model.text_logits(hidden), targets, mask)}

    return _in_chunks(model, chunk_terms, (states, jnp.maximum(tokens, 0), tokens != NO_TARGET))


def _in_chunks(
    model: UniStream, terms: Callable[[PyTree], dict[str, Term]], arrays: PyTree
) -> dict[str, Term]:
    """Logits over a large vocabulary would otherwise be the step's largest array."""
    backbone = model.config.backbone
    if model.execution.remat_for(backbone.layers, backbone.width) in ("none", "matmuls"):
        return terms(arrays)  # Chunks are computed twice, which these policies rule out.
    return sum_over_chunks(
        terms, arrays, max(1, _LOGITS_PER_ROW_AND_CHUNK // model.config.vocabulary)
    )


def take(array: Array, slots: Int[Array, "rows count"]) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(array, slots)


def keyed_noise(
    key: PRNGKeyArray,
    examples: Int[Array, "rows count"],
    positions: Int[Array, "rows count"],
    shape: tuple[int, ...],
) -> Float[Array, "rows count *shape"]:
    """Keyed by example and position, so that packing and sharding cannot change it."""

    def draw(example: Array, position: Array) -> Array:
        own_key = jax.random.fold_in(jax.random.fold_in(key, example), position)
        return jax.random.normal(own_key, shape)

    return jax.vmap(jax.vmap(draw))(examples, positions)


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
        2 * config.width + 2 * config.kv_heads * config.head_dim + 3 * config.hidden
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
