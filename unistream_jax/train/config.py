"""Settings of a training run."""

import math
from dataclasses import dataclass
from typing import Literal

from unistream_jax.errors import UserError
from unistream_jax.layers.execution import AttentionKernel, Execution, Remat
from unistream_jax.schema import require_positive, require_range


@dataclass(frozen=True)
class Training:
    """A stage's optimizer, schedule and logging. The optimizer's defaults are Uni-Stream's.

    Attributes:
        steps: The length of the schedule, in updates.
        learning_rate: The peak learning rate.
        optimizer: AdamW, or Muon, which trains small models faster.
        warmup_share: The share of the steps in which the learning rate rises linearly.
        decay: The shape of the learning rate's decay after the warm-up.
        final_share: The last step's learning rate, as a share of the peak.
        betas: Adam's two decay rates. The first is also Muon's momentum.
        weight_decay: The decoupled weight decay. Biases and norms have none.
        clip_norm: The limit of the global gradient norm, or None for no clipping.
        accumulation: The number of microbatches in a batch. It does not change the result.
        precision: The compute type. `auto` is bfloat16 on accelerators and float32 on a CPU.
        remat: What a layer keeps for the backward pass: everything (`none`), every linear layer's
            result (`matmuls`), those of the attention half (`attention`), or only its input
            (`full`). `auto` is `none` for a small model, and otherwise `full`.
        attention: The attention kernel. `auto` is the device's best one that fits.
        log_every: The steps between lines of `metrics.jsonl`.
        validate_every: The steps between validations.
        checkpoint_every: The steps between checkpoints.
        profile_steps: How many steps to record as an XProf trace, from the third one on.
        max_skipped_in_a_row: Training stops after this many non-finite steps in a row.
        stop_after: A step of the same schedule at which to end early.
        seed: The seed of this stage's weights and batches, in place of the experiment's.
    """

    steps: int
    learning_rate: float = 1e-5
    optimizer: Literal["adamw", "muon"] = "adamw"
    warmup_share: float = 0.01
    decay: Literal["cosine", "linear", "exponential"] = "cosine"
    final_share: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.01
    clip_norm: float | None = 1.0
    accumulation: int = 1
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: Remat = "auto"
    attention: AttentionKernel = "auto"
    log_every: int = 20
    validate_every: int = 500
    checkpoint_every: int = 500
    profile_steps: int = 0
    max_skipped_in_a_row: int = 10
    stop_after: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "steps", "learning_rate", "final_share", "accumulation", "log_every")
        require_positive(self, "validate_every", "checkpoint_every", "max_skipped_in_a_row")
        require_range(self, 0, 0.9, "warmup_share", "weight_decay")
        require_range(self, 0, 1000, "profile_steps")
        if self.clip_norm is not None:
            require_positive(self, "clip_norm")
        if self.stop_after is not None:
            require_range(self, 1, self.steps, "stop_after")
        if self.seed is not None:
            require_range(self, 0, 2**31 - 1, "seed")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"betas must lie in 0..1, not {self.betas}")

    @property
    def last_step(self) -> int:
        return self.stop_after or self.steps

    @property
    def execution(self) -> Execution:
        return Execution(self.remat, self.attention)


@dataclass(frozen=True)
class Parallelism:
    """The mesh `(data, fsdp, tensor)`. `data` takes the devices that the other two axes leave.

    Attributes:
        fsdp: The devices over which weights and optimizer state are sharded. `auto` is those of
            one host or TPU slice.
        tensor: The devices over which each layer is split, for tensor parallelism.
        weights: `whole` keeps the teachers and the step's bf16 weights on every device, so that
            `fsdp` shards only master weights, gradients and optimizer state. `sharded` gathers
            them a layer at a time. `auto` is `whole` where that fits.
        pmap: Whether to use `jax.pmap`, for plain data parallelism on one host.
        cpu_devices: Without an accelerator, the hosts' CPUs act as this many devices together. A
            run then gives the same bits on any number of hosts that divides it.
    """

    fsdp: int | Literal["auto", "all"] = 1
    tensor: int = 1
    weights: Literal["auto", "whole", "sharded"] = "auto"
    pmap: bool = False
    cpu_devices: int = 1

    def __post_init__(self) -> None:
        require_positive(self, "tensor", "cpu_devices", *["fsdp"] * isinstance(self.fsdp, int))
        if self.pmap and (self.fsdp not in (1, "auto") or self.tensor != 1):
            raise UserError("pmap needs fsdp=1 and tensor=1")


def muon(steps: int, learning_rate: float = 8e-3) -> Training:
    """Returns settings for training a small model from scratch with Muon."""
    return Training(steps, learning_rate, "muon", warmup_share=0.03, weight_decay=0.05)


def gan_training(
    steps: int, learning_rate: float = 2e-4, epoch_steps: float = math.inf
) -> Training:
    """Returns TiCodec's settings: Adam without warm-up or clipping, decaying by 2% an epoch."""
    return Training(
        steps,
        learning_rate,
        warmup_share=0,
        decay="exponential",
        final_share=0.98 ** (steps / epoch_steps),
        betas=(0.5, 0.9),
        weight_decay=0,
        clip_norm=None,
    )
