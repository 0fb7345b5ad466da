"""Settings of a training run."""

import math
from dataclasses import dataclass
from typing import Literal

from unistream_jax.errors import UserError
from unistream_jax.layers.execution import AttentionKernel, Execution, Remat
from unistream_jax.schema import require_positive, require_range


@dataclass(frozen=True)
class Training:
    """Linear warm-up, then decay. The optimiser's defaults are Uni-Stream's paper's."""

    steps: int
    learning_rate: float = 1e-5
    optimizer: Literal["adamw", "muon"] = "adamw"  # Muon trains small models faster.
    warmup_share: float = 0.01
    decay: Literal["cosine", "linear", "exponential"] = "cosine"
    final_share: float = 0.01  # Of the learning rate, at the last step.
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.01
    clip_norm: float | None = 1.0
    accumulation: int = 1  # Splits each batch into this many parts; the result is the same.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bf16 on accelerators.
    remat: Remat = "auto"  # auto: `none` for a small model, or else `full`.
    attention: AttentionKernel = "auto"
    log_every: int = 20
    validate_every: int = 500
    checkpoint_every: int = 500
    profile_steps: int = 0  # Records this many steps as an XProf trace, from the third one on.
    max_skipped_in_a_row: int = 10
    stop_after: int | None = None  # Ends at this step of the same schedule: an early checkpoint.
    seed: int | None = None  # In place of the experiment's, for this stage's weights and batches.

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
    """`data` takes the devices that `fsdp` and `tensor` leave. `pmap` is plain data parallelism."""

    fsdp: int | Literal["auto", "all"] = 1  # auto: within each host, or each TPU slice.
    tensor: int = 1
    # `whole` keeps the teachers and the step's bf16 weights on every device, so that `fsdp` splits
    # only master weights, gradients and optimizer state. auto: whole where that fits.
    weights: Literal["auto", "whole", "sharded"] = "auto"
    pmap: bool = False
    # Where there is no accelerator, the hosts' CPUs act as this many devices together. A run then
    # rounds alike, and so gives the same bits, on any number of hosts that divides it.
    cpu_devices: int = 1

    def __post_init__(self) -> None:
        require_positive(self, "tensor", "cpu_devices", *["fsdp"] * isinstance(self.fsdp, int))
        if self.pmap and (self.fsdp not in (1, "auto") or self.tensor != 1):
            raise UserError("pmap needs fsdp=1 and tensor=1")


def muon(steps: int, learning_rate: float = 8e-3) -> Training:
    return Training(steps, learning_rate, "muon", warmup_share=0.03, weight_decay=0.05)


def gan_training(
    steps: int, learning_rate: float = 2e-4, epoch_steps: float = math.inf
) -> Training:
    """TiCodec's: Adam without warm-up or clipping, 2% slower with each epoch."""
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
