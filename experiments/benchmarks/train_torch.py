"""The peer: Uni-Stream's train step in PyTorch, on transformers' modules.

It gets every advantage that such a trainer usually has: SDPA's causal kernel with no mask, a length
bucket for each step, logits at supervised positions only, fused AdamW, batches that are already on
the device, no recomputation and no host synchronisation.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional
from train_workload import DRAWS, LATENT_NOISE, STAGES, Variant, Workload
from transformers.models.vibevoice import modeling_vibevoice as vibevoice

from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.unistream import diffusion
from unistream_jax.unistream.batches import Example, RowShape, pack_row, stack_rows
from unistream_jax.unistream.layouts import Kind
from unistream_jax.unistream.model import UniStreamConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Batch(NamedTuple):
    """A right-padded batch. All but `tokens` are flat, and cover only the positions in use."""

    tokens: torch.Tensor
    frames: torch.Tensor  # Of the voice prompt and the speech.
    acoustic: torch.Tensor
    speech: torch.Tensor  # Indices into `frames`.
    semantic: torch.Tensor
    supervised: torch.Tensor
    targets: torch.Tensor


def padded(examples: Sequence[Example]) -> Batch:
    length = -(-max(len(example.sequence) for example in examples) // 8) * 8
    rows = stack_rows([pack_row([example], RowShape(length, length, 0)) for example in examples])
    is_frame, is_speech = rows.kinds != Kind.TOKEN, rows.kinds == Kind.SPEECH
    flat_slots = rows.target_slots + length * np.arange(len(examples))[:, None]
    arrays = (
        rows.tokens.astype(np.int64),
        np.flatnonzero(is_frame),
        rows.acoustic[is_frame],
        np.flatnonzero(is_speech[is_frame]),
        rows.semantic[is_speech],
        flat_slots[rows.target_mask],
        rows.targets[rows.target_mask].astype(np.int64),
    )
    return Batch(*(torch.tensor(array, device=DEVICE) for array in arrays))


def bucketed(examples: Sequence[Example], steps: int) -> list[Batch]:
    """Sorts by length, and cuts into batches of about equal work."""
    ordered = sorted(examples, key=lambda example: len(example.sequence))
    ends = np.cumsum([len(example.sequence) for example in ordered])
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, steps) / steps)
    return [padded([ordered[i] for i in part]) for part in np.split(np.arange(len(ends)), cuts)]


class Network(torch.nn.Module):
    def __init__(self, config: UniStreamConfig) -> None:
        super().__init__()
        backbone, head = config.backbone, config.head
        self.language_model = transformers.Qwen2Model(
            transformers.Qwen2Config(
                vocab_size=config.vocabulary,
                hidden_size=backbone.width,
                intermediate_size=backbone.hidden,
                num_hidden_layers=backbone.layers,
                num_attention_heads=backbone.heads,
                num_key_value_heads=backbone.kv_heads,
                rope_parameters={"rope_type": "default", "rope_theta": backbone.rope_base},
                attn_implementation="sdpa",
                use_cache=False,
            )
        )
        self.multi_modal_projector = vibevoice.VibeVoiceMultiModalProjector(
            ACOUSTIC_DIM, backbone.width
        )
        self.semantic_connector = vibevoice.VibeVoiceMultiModalProjector(
            SEMANTIC_DIM, backbone.width
        )
        sizes = {"hidden_size": backbone.width, "intermediate_size": head.hidden}
        head_config = transformers.VibeVoiceConfig().diffusion_head_config
        head_config.update(sizes | {"num_hidden_layers": head.layers})
        self.diffusion_head = vibevoice.VibeVoiceDiffusionHead(head_config)
        self.end = config.special_tokens.speech_end
        self.stop_rows = torch.nn.Buffer(
            torch.tensor([config.special_tokens.frame, self.end]), persistent=False
        )

    @property
    def table(self) -> torch.Tensor:
        return self.language_model.embed_tokens.weight

    def compile_parts(self) -> None:
        """Compiles each layer with dynamic shapes, so that one compilation serves every bucket."""
        for module in (*self.language_model.layers, self.diffusion_head):
            module.compile(dynamic=True)

    def states(self, batch: Batch, acoustic: torch.Tensor) -> torch.Tensor:
        frames = self.multi_modal_projector(acoustic)
        frames = frames.index_add(
            0, batch.speech, self.semantic_connector(batch.semantic).to(frames)
        )
        inputs = self.language_model.embed_tokens(batch.tokens.flatten())
        inputs = inputs.index_copy(0, batch.frames, frames.to(inputs)).view(*batch.tokens.shape, -1)
        return self.language_model(inputs_embeds=inputs).last_hidden_state.flatten(0, 1)


def divergence(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    logs = (functional.log_softmax(logits.float(), -1) for logits in (student, teacher))
    return functional.kl_div(*logs, log_target=True, reduction="batchmean")


def text_terms(
    logits: torch.Tensor, targets: torch.Tensor, teacher: torch.Tensor | None
) -> list[torch.Tensor]:
    supervised = functional.cross_entropy(logits.float(), targets)
    return [supervised] if teacher is None else [supervised, divergence(logits, teacher)]


class Objective:
    """`asr` and `tts` give the supervised terms, each followed by its distillation term."""

    def __init__(self, latent_noise: float = LATENT_NOISE, compiled: bool = False) -> None:
        self.latent_noise = latent_noise
        self.text_terms = torch.compile(text_terms, dynamic=True) if compiled else text_terms
        self.signal, self.noise = (
            torch.tensor(x, device=DEVICE) for x in (diffusion.SIGNAL, diffusion.NOISE)
        )

    def sampled(self, batch: Batch) -> torch.Tensor:
        rows, length = batch.tokens.shape
        spread = self.latent_noise * torch.randn(rows, 1, device=DEVICE)[batch.frames // length]
        return batch.acoustic + spread * torch.randn_like(batch.acoustic)

    def asr(self, batch: Batch, student: Network, teacher: Network | None) -> list[torch.Tensor]:
        acoustic = self.sampled(batch)

        def logits(model: Network) -> torch.Tensor:
            return functional.linear(model.states(batch, acoustic)[batch.supervised], model.table)

        with torch.no_grad():
            teacher_logits = teacher and logits(teacher)
        return self.text_terms(logits(student), batch.targets, teacher_logits)

    def tts(self, batch: Batch, student: Network, teacher: Network | None) -> list[torch.Tensor]:
        acoustic = self.sampled(batch)
        clean = acoustic[batch.speech].repeat_interleave(DRAWS, 0)
        times = torch.randint(diffusion.TIMES, (len(clean),), device=DEVICE)
        noise = torch.randn_like(clean)
        a, s = self.signal[times, None], self.noise[times, None]

        def predict(model: Network) -> tuple[torch.Tensor, torch.Tensor]:
            states = model.states(batch, acoustic)
            condition = states[batch.frames[batch.speech] - 1].repeat_interleave(DRAWS, 0)
            velocity = model.diffusion_head(a * clean + s * noise, times.float(), condition)
            stop = functional.linear(states[batch.supervised], model.table[model.stop_rows])
            return velocity.float(), stop

        with torch.no_grad():
            teacher_velocity, teacher_stop = predict(teacher) if teacher else (None, None)
        velocity, stop = predict(student)
        targets = [a * noise - s * clean, *([teacher_velocity] if teacher else [])]
        terms = [functional.mse_loss(velocity, target) for target in targets]
        return terms + text_terms(stop, (batch.targets == student.end).long(), teacher_stop)


def prepare(workload: Workload, stage: str, compiled: bool) -> Variant:
    tasks, distilled = STAGES[stage]
    batches = {task: bucketed(workload.task(task)[0], workload.steps) for task in tasks}
    usual = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    dtype = getattr(torch, workload.precision, usual)
    with DEVICE:
        student = Network(workload.network)
    teachers = {task: copy.deepcopy(student).to(dtype).requires_grad_(False) for task in distilled}
    if compiled:
        torch._dynamo.config.recompile_limit = 64
        for model in (student, *teachers.values()):
            model.compile_parts()
    objective = Objective(compiled=compiled)
    optimizer = torch.optim.AdamW(
        student.parameters(), 1e-5, (0.9, 0.95), weight_decay=0.01, fused=True
    )

    def step(index: int) -> None:
        for task in tasks:
            with torch.autocast(DEVICE.type, dtype, enabled=torch.float32 != dtype):
                terms = getattr(objective, task)(batches[task][index], student, teachers.get(task))
            sum(terms).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    positions = sum(batch.tokens.numel() for each in batches.values() for batch in each)
    if DEVICE.type == "cpu":
        return Variant(step, lambda: None, "cpu", positions, lambda: None)
    cuda = torch.cuda
    return Variant(
        step, cuda.synchronize, cuda.get_device_name(), positions, cuda.max_memory_allocated
    )
