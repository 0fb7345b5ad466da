"""How FlashTTS draws speech tokens and mel frames."""

from dataclasses import dataclass
from typing import Literal

from unistream_jax.losses.mean_flow import MAX_STEPS
from unistream_jax.schema import require_positive, require_range


@dataclass(frozen=True)
class TokenSampling:
    """The defaults are those of the authors' release; each model stores its own."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 25
    top_p: float = 0.8
    repeat_window: int = 10  # A token among the last so many is drawn again, from all tokens.
    heads: int | None = None  # Draft heads to use; by default, all.
    verification: Literal["exact", "top_k"] = "exact"  # The authors' `top_k` changes the result.
    steps: int = 2  # Evaluations of the token-to-mel network.
    noise: float = 1.0  # Scales that network's starting noise.

    def __post_init__(self) -> None:
        require_positive(self, "top_k", "top_p")
        require_range(self, 0, 100, "temperature", "repeat_window", "noise")
        require_range(self, 0, 1, "top_p")
        require_range(self, 1, MAX_STEPS, "steps")
