"""Uni-Stream's training objectives, from a batch to named loss terms, and their FLOP count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.packing import NO_TARGET
from unistream_jax.layers.attention import packed_visibility
from unistream_jax.losses import tokens as token_losses
from unistream_jax.losses.diffusion import diffusion_loss, velocity_distillation
from unistream_jax.losses.mean_flow import FlowTimes, mean_flow_loss, on_path
from unistream_jax.losses.objective import Forward, Objective
from unistream_jax.losses.term import Term, sum_over_chunks
from unistream_jax.losses.work import Work
from unistream_jax.schema import require_positive
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.unistream.batches import Rows
from unistream_jax.unistream.diffusion import TIMES, add_noise, schedule_at
from unistream_jax.unistream.layouts import Kind
from unistream_jax.unistream.model import UniStream, UniStreamConfig
from unistream_jax.unistream.student import MeanFlowHead, linear_velocity

_LOGITS_PER_ROW_AND_CHUNK = 1 << 24


@dataclass(frozen=True)
class DiffusionTraining:
    """How the diffusion head is trained.

    `feedback_noise` and `name_words` help a model that trains from scratch. The paper, which
    fine-tunes, uses neither.

    Attributes:
        draws: The number of noise draws for each frame.
        skew: Times are 1000 * uniform^(1 / skew), so a value above 1 favours high noise.
        feedback_noise: The largest share of noise in the frames that the model reads back.
        name_words: Adds the term `word_ce`, with which the text head predicts each frame's word.
    """

    draws: int = 4
    skew: float = 1.0
    feedback_noise: float = 0.0
    name_words: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "draws", "skew")


class _Pass(NamedTuple):
    """The first fields of a `Forward`. Each task's loss adds its predictions to `outputs`."""

    outputs: dict[str, Array]
    hidden_states: dict[str, list[Float[Array, "rows length width"]]]
    model: UniStream


def _run_backbone(
    model: UniStream, batch: Mapping[str, Rows], windows: Mapping[str, int], record: bool = False
) -> _Pass:
    """Runs a bound model over all tasks' rows in one teacher-forced pass."""
    inputs = [model.embed(x.tokens, x.kinds, x.acoustic, x.semantic) for x in batch.values()]
    masks = [
        packed_visibility(x.positions, x.segments, x.prefix, windows[t]) for t, x in batch.items()
    ]
    states = zip(batch, model.backbone.together(inputs, masks), strict=True)
    layers = dict(zip(batch, model.backbone.layer_outputs(masks), strict=True)) if record else {}
    return _Pass({f"{task}_states": x for task, x in states}, layers, model)


def hidden_states(model: UniStream, rows: Rows, window: int) -> Float[Array, "rows length width"]:
    """Returns the teacher-forced states of a bound model, after its final norm."""
    return _run_backbone(model, {"any": rows}, {"any": window}).outputs["any_states"]


@dataclass(frozen=True)
class UniStreamObjective(Objective):
    """The supervised and distillation terms for a batch that maps `asr` and `tts` to `Rows`.

    `Forward.hidden_states` has each transformer layer's output under `asr` and `tts`.
    `Forward.teachers` has those keys too, and each teacher has its own task's outputs.
    `Forward.outputs` has these keys, for the tasks that the stage trains:

    - `asr_states`, `tts_states`: the states after the final norm, `[rows, length, width]`.
    - `asr_logits`: the text logits at `target_slots`, `[rows, targets, vocabulary]`.
    - `stop_logits`: the logits of (continue, end) at `target_slots`, `[rows, targets, 2]`.
    - `diffusion_input`, `diffusion_prediction`, `diffusion_target`: the noisy latents at
      `frame_slots`, the head's output and its target. They broadcast to
      `[rows, frames, draws, 64]`.
    - `diffusion_times`: the noise levels, in 0..999, `[rows, frames, draws]`.

    Attributes:
        model: The network, unbound.
        windows: Each task's attention window, in positions.
        latent_noise: The speech tokenizer's posterior noise scale.
        diffusion: How the diffusion head is trained.
        teachers: The teachers' networks by task. Their weights are the trainer's constants.
    """

    model: UniStream
    windows: Mapping[str, int]
    latent_noise: float
    diffusion: DiffusionTraining = DiffusionTraining()
    teachers: Mapping[str, UniStream] = field(default_factory=dict)

    def forward(
        self, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray, record: bool
    ) -> tuple[dict[str, Term], Forward]:
        sampled = {task: self._sample_latents(rows, key) for task, rows in batch.items()}
        inputs = dict(sampled)
        if "tts" in inputs and self.diffusion.feedback_noise:
            inputs["tts"] = self._noisy_feedback(inputs["tts"], key)
        model = self.model.with_params(params, record)
        student = _run_backbone(model, inputs, self.windows, record)
        terms, teachers = dict[str, Term](), dict[str, _Pass]()
        for task, rows in sampled.items():
            if task in self.teachers:
                model, own = self.teachers[task].with_params(constants[task], record), inputs[task]
                with jax.named_scope(f"{task}_teacher"):
                    teachers[task] = _run_backbone(model, {task: own}, self.windows, record)
            with jax.named_scope(f"{task}_loss"):
                if task == "asr":
                    terms |= self._asr_terms(rows, student, teachers.get(task), record)
                else:
                    terms |= self._tts_terms(rows, student, teachers.get(task), key)
        return terms, Forward(*student, teachers={t: Forward(*x) for t, x in teachers.items()})

    def states(
        self, params: PyTree, batch: Mapping[str, Rows], task: str
    ) -> Float[Array, "rows length width"]:
        """Returns one task's final states, from a pass of its own over latents without noise."""
        return hidden_states(self.model.with_params(params), batch[task], self.windows[task])

    def _asr_terms(
        self, rows: Rows, student: _Pass, teacher: _Pass | None, record: bool
    ) -> dict[str, Term]:
        def chunk_terms(chunk: PyTree) -> dict[str, Term]:
            hidden, targets, mask = chunk
            logits = student.model.text_logits(hidden[0])
            terms = {
                "asr_ce": token_losses.asr_cross_entropy(logits, targets, mask),
                "asr_token_errors": token_losses.token_errors(logits, targets, mask),
            }
            if teacher:
                teacher_logits = teacher.model.text_logits(hidden[1])
                terms["asr_kd"] = token_losses.asr_distillation(logits, teacher_logits, mask)
            return terms

        states = []
        for each in filter(None, (student, teacher)):
            states.append(take(each.outputs["asr_states"], rows.target_slots))
            if record:  # XLA drops these unchunked logits unless a custom loss reads them.
                each.outputs["asr_logits"] = each.model.text_logits(states[-1])
        return _in_chunks(student.model, chunk_terms, (states, rows.targets, rows.target_mask))

    def _tts_terms(
        self, rows: Rows, student: _Pass, teacher: _Pass | None, key: PRNGKeyArray
    ) -> dict[str, Term]:
        draws = _frame_noise(jax.random.fold_in(key, 1), rows, self.diffusion.draws, extra=1)
        uniform = jax.scipy.special.ndtr(draws[..., -1]) ** (1 / self.diffusion.skew)
        times = jnp.minimum(uniform * TIMES, TIMES - 1).astype(jnp.int32)
        clean = student.model.scale_latents(take(rows.acoustic, rows.frame_slots))[:, :, None]
        predicted = student.model.diffusion_head.config.prediction
        noisy, target = add_noise(clean, draws[..., :-1], times, predicted)

        def predict(each: _Pass) -> tuple[Array, Array, Array]:
            condition = _conditions(each.outputs["tts_states"], rows)
            stop = each.model.stop_logits(take(each.outputs["tts_states"], rows.target_slots))
            output = each.model.diffusion_head(noisy, condition[:, :, None], times)
            each.outputs.update(diffusion_input=noisy, diffusion_times=times, stop_logits=stop)
            each.outputs.update(diffusion_prediction=output, diffusion_target=target)
            return output, stop, condition

        output, stop, condition = predict(student)
        ends = rows.targets == student.model.config.special_tokens.speech_end
        terms = {
            "diffusion": diffusion_loss(output, target, rows.frame_mask),
            "stop_ce": token_losses.stop_cross_entropy(stop, ends, rows.target_mask),
        }
        if self.diffusion.name_words:
            terms |= _word_terms(student.model, condition, rows.frame_tokens)
        if teacher:
            teacher_output, teacher_stop, _ = predict(teacher)
            terms["velocity_kd"] = velocity_distillation(output, teacher_output, rows.frame_mask)
            terms["stop_kl"] = token_losses.stop_distillation(stop, teacher_stop, rows.target_mask)
        return terms

    def _sample_latents(self, rows: Rows, key: PRNGKeyArray) -> Rows:
        """Replaces each posterior mean with a sample."""
        key = jax.random.fold_in(key, 0)
        spread = keyed_noise(key, rows.examples, jnp.full_like(rows.positions, -1), (1,))
        noise = keyed_noise(key, rows.examples, rows.positions, (ACOUSTIC_DIM,))
        return rows._replace(acoustic=rows.acoustic + self.latent_noise * spread * noise)

    def _noisy_feedback(self, rows: Rows, key: PRNGKeyArray) -> Rows:
        """Generated frames are less sharp than real ones. Noise teaches it to rely on the text."""
        features = jnp.concatenate([rows.acoustic, rows.semantic], axis=-1)
        shape = (features.shape[-1] + 1,)
        noise = keyed_noise(jax.random.fold_in(key, 2), rows.examples, rows.positions, shape)
        share = self.diffusion.feedback_noise * jax.scipy.special.ndtr(noise[..., -1:])
        mixed = features + share * (noise[..., :-1] - features)
        return rows._replace(acoustic=mixed[..., :ACOUSTIC_DIM], semantic=mixed[..., ACOUSTIC_DIM:])


@dataclass(frozen=True)
class HeadDistillation(Objective):
    """The mean-flow student's loss against the guided diffusion head of the frozen model.

    A batch is `Rows` of shape `[rows, branches, ...]`: the same frames under each guidance branch.

    `Forward.model` is the student. `Forward.outputs` has its input `z`, its `velocity`, both
    `[rows, frames, draws, 64]`, and the times `r` and `t`. `Forward.hidden_states` has its layers
    under `mean_flow_head`, `[rows, frames * draws, width]`. `Forward.teachers["tts"]` has the
    outputs `tts_states` and the guided `velocity`, and the transformer's layers under `tts`.
    The states there have `rows * branches` rows.
    """

    model: UniStream
    student: MeanFlowHead
    window: int
    branch_weights: tuple[float, float, float]
    times: FlowTimes
    draws: int

    def forward(
        self, params: PyTree, constants: PyTree, batch: Rows, key: PRNGKeyArray, record: bool
    ) -> tuple[dict[str, Term], Forward]:
        model = self.model.with_params(constants, record)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        teacher = _run_backbone(model, {"tts": flat}, {"tts": self.window}, record)
        hidden = _conditions(teacher.outputs["tts_states"], flat)
        # [rows, frames, draws, branches, width]
        hidden = hidden.reshape(*batch.frame_slots.shape, -1).swapaxes(1, 2)[:, :, None]

        rows = jax.tree.map(lambda x: x[:, 0], batch)
        normal = _frame_noise(key, rows, self.draws, extra=5)
        r, t = self.times(normal[..., ACOUSTIC_DIM:])
        clean = model.scale_latents(take(rows.acoustic, rows.frame_slots))[:, :, None]
        z = on_path(clean, normal[..., :ACOUSTIC_DIM], t)

        modulations = model.diffusion_head.modulations(hidden, schedule_at(t)[2])
        branches = linear_velocity(model.diffusion_head, z[..., None, :], t[..., None], modulations)
        guided = jnp.sum(branches * jnp.array(self.branch_weights)[:, None], axis=-2)
        teacher.outputs["velocity"], condition = guided, hidden[..., 0, :].astype(jnp.float32)

        def velocity(z: Array, r: Array, t: Array) -> Array:
            return self.student.with_params(params["mean_flow_head"]).velocity(z, condition, r, t)

        mask = rows.frame_mask[..., None].repeat(self.draws, axis=-1)
        terms = {"mean_flow": mean_flow_loss(velocity, z, guided, r, t, mask)}
        if not record:
            return terms, Forward()
        student = self.student.with_params(params["mean_flow_head"], record)
        outputs = {"z": z, "r": r, "t": t, "velocity": student.velocity(z, condition, r, t)}
        layers: list[Array] = student.get_variable("states", "all")
        layers = [x.reshape(len(z), -1, x.shape[-1]) for x in layers]
        teachers = {"tts": Forward(*teacher)}
        return terms, Forward(outputs, {"mean_flow_head": layers}, student, teachers)


def _conditions(states: Float[Array, "rows length width"], rows: Rows) -> Array:
    """Returns the state before each frame, since the frame's own state would show the answer."""
    return take(states, jnp.maximum(rows.frame_slots - 1, 0))


def _word_terms(
    model: UniStream, states: Float[Array, "rows frames width"], tokens: Int[Array, "rows frames"]
) -> dict[str, Term]:
    def chunk_terms(chunk: PyTree) -> dict[str, Term]:
        hidden, targets, mask = chunk
        return {"word_ce": token_losses.asr_cross_entropy(model.text_logits(hidden), targets, mask)}

    return _in_chunks(model, chunk_terms, (states, jnp.maximum(tokens, 0), tokens != NO_TARGET))


def _in_chunks(
    model: UniStream, terms: Callable[[PyTree], dict[str, Term]], arrays: PyTree
) -> dict[str, Term]:
    """Sums the terms in chunks, or a large vocabulary's logits would be the largest array."""
    backbone = model.config.backbone
    if model.execution.remat_for(backbone.layers, backbone.width) in ("none", "matmuls"):
        return terms(arrays)  # Chunks are computed twice, which these policies rule out.
    size = max(1, _LOGITS_PER_ROW_AND_CHUNK // model.config.vocabulary)
    return sum_over_chunks(terms, arrays, size)


def take(array: Array, slots: Int[Array, "rows count"]) -> Array:
    """Gathers each row's positions `slots`."""
    return jax.vmap(lambda row, chosen: row[chosen])(array, slots)


def keyed_noise(
    key: PRNGKeyArray,
    examples: Int[Array, "rows count"],
    positions: Int[Array, "rows count"],
    shape: tuple[int, ...],
) -> Float[Array, "rows count *shape"]:
    """Draws noise by example and position, so that packing and sharding cannot change it."""

    def draw(example: Array, position: Array) -> Array:
        own_key = jax.random.fold_in(jax.random.fold_in(key, example), position)
        return jax.random.normal(own_key, shape)

    return jax.vmap(jax.vmap(draw))(examples, positions)


def _frame_noise(key: PRNGKeyArray, rows: Rows, draws: int, extra: int) -> Array:
    """Draws a noise latent and `extra` more normal values, `draws` times for each frame."""
    examples, positions = (take(x, rows.frame_slots) for x in (rows.examples, rows.positions))
    return keyed_noise(key, examples, positions, (draws, ACOUSTIC_DIM + extra))


def batch_work(
    objective: UniStreamObjective, batch: Mapping[str, Rows], lora: bool = False
) -> Work:
    """Counts a step's audio, tokens and matmul FLOPs, the teachers' forward passes included."""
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


def _forward_flops(
    config: UniStreamConfig, objective: UniStreamObjective, task: str, rows: Rows, student: bool
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the FLOPs in the weights that LoRA freezes, and those elsewhere."""
    backbone, head, width = config.backbone, config.head, float(config.backbone.width)
    real, frames = rows.segments > 0, _count(rows.frame_mask)
    visible = jnp.minimum(rows.positions + 1, rows.prefix + objective.windows[task])
    logits = _count(rows.target_mask) * (config.vocabulary if task == "asr" else 2)
    if student and objective.diffusion.name_words:
        logits += frames * config.vocabulary
    layer = width * (2 * width + 2 * backbone.kv_heads * backbone.head_dim + 3 * backbone.hidden)
    adapted = _count(real) * (backbone.layers * layer) + logits * width
    rest = (
        _count(real * visible) * 2 * width * backbone.layers
        + _count(rows.kinds != Kind.TOKEN) * width * (ACOUSTIC_DIM + width)
        + _count(rows.kinds == Kind.SPEECH) * width * (SEMANTIC_DIM + width)
    )
    if head:
        per_draw = (
            3 * (head.layers * (head.width + head.hidden) + head.width) + 256 + 2 * ACOUSTIC_DIM
        )
        rest += frames * head.width * (width + objective.diffusion.draws * per_draw)
    return 2 * adapted, 2 * rest
