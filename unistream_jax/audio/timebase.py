"""The one sample rate and frame rate that every part shares."""

import numpy as np
from jaxtyping import Float

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 3_200
FRAME_RATE = SAMPLE_RATE / FRAME_SAMPLES

Samples = Float[np.ndarray, " samples"]


def frame_count(samples: int) -> int:
    """Returns the number of frames that cover `samples`. The last one may be partial."""
    return -(-samples // FRAME_SAMPLES)


def frames_until(seconds: float, total: int) -> int:
    """Returns how many of an utterance's `total` frames reach to `seconds`, and at least one."""
    # Through whole samples: in floats, ceil(4.4 * 7.5) gives 34 instead of 33.
    return min(max(frame_count(round(seconds * SAMPLE_RATE)), 1), total)
