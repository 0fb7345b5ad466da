"""Settings of a training run."""

from dataclasses import dataclass
from typing import Literal

from unistream_jax.schema import require_positive, require_range


@dataclass(frozen=True)
class Training:
    """Linear warm-up, then cosine decay. The optimiser's defaults are the paper's."""

    steps: int
    learning_rate: float = 1e-5
    optimizer: Literal["adamw", "muon"] = "adamw"  # Muon trains small models faster.
    warmup_share: float = 0.01
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    accumulation: int = 1  # Splits each batch into this many parts; the result is the same.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bf16 on accelerators.
    log_every: int = 20
    validate_every: int = 500
    checkpoint_every: int = 500
    max_skipped_in_a_row: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "steps", "learning_rate", "clip_norm", "accumulation", "log_every")
        require_positive(self, "validate_every", "checkpoint_every", "max_skipped_in_a_row")
        require_range(self, 0, 0.9, "warmup_share", "weight_decay")


@dataclass(frozen=True)
class Parallelism:
    """`data` takes the devices that `fsdp` and `tensor` leave. `pmap` is plain data parallelism."""

    fsdp: int = 1
    tensor: int = 1
    pmap: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "fsdp", "tensor")
        if self.pmap:
            require_range(self, 1, 1, "fsdp", "tensor")
