"""`metrics.jsonl` and TensorBoard events."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples


class Summaries:
    """Forgets what was logged after `resumed_step`, since those steps run again."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        with self._path.open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > resumed_step:
                    break
                kept += len(line)
            file.truncate(kept)
        self._events = SummaryWriter(str(folder.resolve()), purge_step=resumed_step + 1)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        for name, value in finite.items():
            if value is not None:
                self._events.add_scalar(name, value, step)

    def audio(self, step: int, clips: Mapping[str, Samples]) -> None:
        for name, samples in clips.items():
            self._events.add_audio(name, np.clip(samples, -1, 1), step, SAMPLE_RATE)

    def close(self) -> None:
        self._events.close()
