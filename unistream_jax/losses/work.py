"""The useful work in a batch, from which throughput and MFU are computed."""

from typing import Any, NamedTuple


class Work(NamedTuple):
    """Scalars that add up over batches. `flops` leaves out padding and recomputation."""

    audio_seconds: Any
    tokens: Any = 0.0
    positions: Any = 0.0  # Tokens and padding.
    flops: Any = 0.0
