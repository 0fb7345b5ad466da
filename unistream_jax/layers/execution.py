"""How a transformer is computed. No choice here changes its result beyond rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax

Remat = Literal["auto", "none", "matmuls", "attention", "full"]
AttentionKernel = Literal["auto", "xla", "blocks", "cudnn", "splash"]

# Names of a layer's intermediate values.
PROJECTED, ATTENDED, GATED = "projected", "attended", "gated"
_KEPT = {"matmuls": (PROJECTED, ATTENDED, GATED), "attention": (PROJECTED, ATTENDED), "full": ()}
_SMALL_MODEL = 4096  # Layers x width.


@dataclass(frozen=True)
class Execution:
    """`remat` says what a layer keeps for the backward pass; the rest is computed again.

    `none` keeps everything; `matmuls`, the result of every linear layer; `attention`, those of the
    attention half; `full`, only the layer's input.
    """

    remat: Remat = "auto"
    attention: AttentionKernel = "auto"

    def remat_for(self, layers: int, width: int) -> Remat:
        if self.remat != "auto":
            return self.remat
        return "none" if layers * width <= _SMALL_MODEL else "full"


def remat_policy(remat: Remat) -> Callable[..., bool]:
    return jax.checkpoint_policies.save_only_these_names(*_KEPT[remat])
