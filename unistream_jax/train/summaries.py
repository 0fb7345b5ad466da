"""Writes a stage's `metrics.jsonl` and TensorBoard events."""

import contextlib
import io
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import TransientError
from unistream_jax.folders import write_whole
from unistream_jax.locations import is_remote, scratch_folder
from unistream_jax.progress import say

METRICS = "metrics.jsonl"
_UPLOAD_SECONDS = 60


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """Returns a stage's log, without the lines that a crash has cut short or zeroed."""
    logged = []
    for line in (folder / METRICS).read_bytes().replace(b"\0", b"\n").splitlines():
        with contextlib.suppress(ValueError):
            values = json.loads(line)
            if isinstance(values, dict) and isinstance(values.get("step"), int):
                logged.append(values)
    return logged


class Summaries:
    """Writes the logs, and drops those of the steps after `resumed_step`, which run again."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        # A bucket's files cannot be appended to, so they are written here and copied now and then.
        self._folder, self._local = folder, scratch_folder() if is_remote(folder) else folder
        self._uploaded = time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        logged = read_metrics(folder) if (folder / METRICS).exists() else []
        kept = (json.dumps(values) + "\n" for values in logged if values["step"] <= resumed_step)
        write_whole(self._local / METRICS, "".join(kept).encode())
        # The libraries' own writers import PyTorch or TensorFlow where installed, for seconds.
        name = f"events.out.tfevents.{time.time():.6f}"  # TensorBoard reads them in this order.
        self._events = RecordWriter((self._local / name).open("xb"))
        self._event(resumed_step + 1, file_version="brain.Event:2")
        self._event(resumed_step + 1, session_log={"status": "START"})  # It hides later steps.

    def _event(self, step: int, **content: Any) -> None:
        self._events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._events.flush()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with (self._local / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        shown = [Summary.Value(tag=k, simple_value=v) for k, v in finite.items() if v is not None]
        self._event(step, summary=Summary(value=shown))
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.upload()

    def audio(self, step: int, clips: Mapping[str, Samples]) -> None:
        for name, samples in clips.items():
            wav = io.BytesIO()
            soundfile.write(wav, np.clip(samples, -1, 1), SAMPLE_RATE, format="WAV")
            audio = Summary.Audio(
                sample_rate=SAMPLE_RATE,
                num_channels=1,
                length_frames=len(samples),
                encoded_audio_string=wav.getvalue(),
                content_type="audio/wav",
            )
            self._event(step, summary=Summary(value=[Summary.Value(tag=name, audio=audio)]))

    def upload(self) -> None:
        """An outage does not stop training here, since the next upload makes up for this one."""
        try:
            self._upload()
        except TransientError as error:
            say(f"warning: {error}")
        self._uploaded = time.monotonic()

    def _upload(self) -> None:
        for file in self._local.iterdir() if is_remote(self._folder) else ():
            (self._folder / file.name).write_bytes(file.read_bytes())  # It grows while it is sent.

    def close(self) -> None:
        self._events.close()
        self._upload()
